// Calling the job's host functions.
#pragma once

#include "check.h"

namespace hc {

using status = hostcall::CallStatus;

// What a call gives back: how it went, and the function's value.
template <class T>
struct result {
  hc::status status;
  T value;  // zero unless it is ok
  HC_INLINE bool ok() const { return status == hc::status::ok; }
};

template <>
struct result<void> {
  hc::status status;
  HC_INLINE bool ok() const { return status == hc::status::ok; }
};

namespace detail {

using hostcall::Type;

// A type's code in a signature, and how it is sent.
template <class T>
struct Wire {
  static constexpr bool is_real = is_any<T, float, double>();
  static_assert(
      is_real || is_any<T, bool, char, signed char, short, int, long, long long, unsigned char,
                        unsigned short, unsigned, unsigned long, unsigned long long>(),
      "host functions take and return bool, integers, float and double, and take hc::span");
  static constexpr u64 width = sizeof(T) == 8 ? 3 : sizeof(T) / 2;
  static constexpr u64 code = is_any<T, bool>() ? u64(Type::bool_)
                              : is_real ? u64(sizeof(T) == 4 ? Type::float32_ : Type::float64_)
                                        : u64(T(-1) < T(0) ? Type::int8_ : Type::uint8_) + width;

  static HC_INLINE hostcall::Block pack(T value) {
    u64 bits = 0;
    if constexpr (is_real)
      memcpy(&bits, &value, sizeof value);
    else
      bits = value;
    return {u32(bits), u32(bits >> 32), 0};
  }
};

template <class T>
struct Wire<span<T>> {
  static constexpr u64 code = hostcall::span_code | Wire<T>::code;
  static HC_INLINE hostcall::Block pack(span<T> value) {
    // A size that does not fit must still be too large.
    u64 most = (1ull << 40) - 1;
    return hostcall::make_block(reinterpret_cast<u64>(value.data()),
                                value.size() < most ? value.size() : most);
  }
};

template <>
struct Wire<void> {
  static constexpr u64 code = u64(Type::void_);
};

template <class R, class... A>
HC_INLINE result<R> send(Name name, bool posted, A... arguments) {
  static_assert(sizeof...(A) <= hostcall::max_arguments,
                "a host function takes 8 arguments at most");
  hostcall::Call call;
  call.name = hostcall::name_hash(name.value);
  call.signature = Wire<R>::code;
  call.count = 0;
  call.posted = posted;
  ((call.arguments[call.count] = Wire<A>::pack(arguments),
    call.signature |= Wire<A>::code << hostcall::code_bits * ++call.count),
   ...);
  result<R> answer{};
  name.announce();
  answer.status = status(HC_SERVICE(call, name, name.value, &call, int(status::unknown)));
  if constexpr (!is_any<R, void>())
    if (answer.ok()) memcpy(&answer.value, &call.result, sizeof(R));
  return answer;
}

}  // namespace detail

// Calls the function once for this thread, and waits for its answer.
template <class R = void, class... A>
HC_INLINE result<R> call(detail::Name name, A... arguments) {
  return detail::send<R>(name, false, arguments...);
}

// Calls a function that returns nothing, and does not wait for it.
template <class... A>
HC_INLINE void post(detail::Name name, A... arguments) {
  detail::send<void>(name, true, arguments...);
}

// One call for the lanes that get here together, with the arguments of the lowest.
template <class R = void, class... A>
HC_INLINE result<R> call_warp(detail::Name name, A... arguments) {
#ifdef __CUDACC__
  unsigned lanes = __activemask(), leader = __ffs(lanes) - 1, lane;
  asm("mov.u32 %0, %%laneid;" : "=r"(lane));
  lanes |= 1u << lane;  // it is kept across a wait: see lanes_with in platform_cuda.h
  result<R> answer{};
  __syncwarp(lanes);  // the function must see what the other lanes wrote
  if (lane == leader) answer = hc::call<R>(name, arguments...);
  __syncwarp(lanes);
  unsigned words[(sizeof answer + 3) / 4];
  memcpy(words, &answer, sizeof answer);
  for (unsigned& word : words) word = __shfl_sync(lanes, word, leader);
  memcpy(&answer, words, sizeof answer);
  return answer;
#else
  return hc::call<R>(name, arguments...);
#endif
}

// One call for the block, with the arguments of its first thread. Every thread must get here.
template <class R = void, class... A>
HC_INLINE result<R> call_block(detail::Name name, A... arguments) {
  __shared__ result<R> shared;
  __syncthreads();  // the function must see what the block wrote, and the last answer is read
  if (!threadIdx.x && !threadIdx.y && !threadIdx.z) shared = hc::call<R>(name, arguments...);
  __syncthreads();
  return shared;
}

}  // namespace hc
