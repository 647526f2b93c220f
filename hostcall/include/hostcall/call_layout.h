// What hc::call hands to the runtime.
#pragma once

#include "layout.h"

namespace hostcall {

enum class CallStatus : u32 { ok, unknown, mismatch, raised, timeout };

// Named as in a signature, with an underscore, since a program may have macros of those names. Each
// family is in order of size.
enum class Type : u32 {
  void_,
  bool_,
  int8_,
  int16_,
  int32_,
  int64_,
  uint8_,
  uint16_,
  uint32_,
  uint64_,
  float32_,
  float64_
};

HOSTCALL_INLINE u32 bytes_of(Type type) {
  if (type < Type::int8_ || type > Type::float64_) return 1;
  return type >= Type::float32_ ? 4 << (type == Type::float64_)
                                : 1 << (u32(type) - u32(Type::int8_)) % 4;
}

// A signature has the code of its result in its lowest bits, and then that of each argument. A code
// is a Type, with `span_code` added for a span of that.
constexpr u32 code_bits = 5, span_code = 16;

HOSTCALL_INLINE u32 code_at(u64 signature, u32 index) {
  return signature >> code_bits * index & 31;
}

HOSTCALL_INLINE u32 count_arguments(u64 signature) {
  u32 count = 0;
  while (count < max_arguments && code_at(signature, count + 1)) count++;
  return count;
}

// FNV-1a, which the compiler works out for a literal.
HOSTCALL_INLINE constexpr u64 name_hash(const char* name) {
  u64 state = 0xcbf29ce484222325;
#ifdef __CUDA_ARCH__
#pragma unroll
#endif
  for (int i = 0; i < 64; i++) {
    if (!name[i]) break;
    state = (state ^ static_cast<unsigned char>(name[i])) * 0x100000001b3;
  }
  return state;
}

// One thread's call of a host function, in its own memory.
struct Call {
  u64 name;  // hashed
  u64 signature;
  u32 count, posted;
  u64 result;
  Block arguments[max_arguments];  // a span, or a scalar's 64 bits in the first two words
};

// span_code, in the place of each argument that has it.
HOSTCALL_INLINE u64 span_bits(u64 signature) { return signature & 0x108421084200; }

}  // namespace hostcall
