// Checks that record the values.
#pragma once

#include "services.h"

#if defined(HC_REQUESTS) && !defined(__CUDACC_RTC__) && defined(NDEBUG)
extern "C" __host__ __device__ void __assert_fail(const char*, const char*, unsigned,
                                                  const char*) noexcept;
#endif

namespace hc {
namespace detail {

template <class T>
HC_INLINE void put(char* arguments, unsigned& used, T value) {
  used = (used + sizeof value - 1) / sizeof value * sizeof value;
  memcpy(arguments + used, &value, sizeof value);
  used += sizeof value;
}

template <class... T>
HC_INLINE bool failed(At<int> line, const char*, const char* format, T... values) {
  // The line, the count, and then the values as vprintf takes them.
  alignas(8) char arguments[8 * sizeof...(T) + 8];
  unsigned used = 0;
  put(arguments, used, line.value);
  put(arguments, used, int(sizeof...(T)));
  (put(arguments, used, promote(values)), ...);
  HC_SERVICE(check, line, format, arguments, 0);
  return false;
}

HC_INLINE bool failed(At<int> line, const char* condition) {
  return failed(line, nullptr, "%s", condition);
}

template <class T>
HC_INLINE T finite(At<int> line, T value, const char* expression) {
  bool ok;
  if constexpr (is_any<T, double>())
    ok = fabs(value) <= 0x1.fffffffffffffp1023;
  else
    ok = fabsf(float(value)) <= 0x1.fffffep127f;
  if (!ok) failed(line, nullptr, "%s is %g", expression, value);
  return value;
}

#ifdef HC_REQUESTS
// As a failed assert does, whatever NDEBUG says.
HC_INLINE void end_kernel(const char* file, unsigned line) {
#ifdef __CUDACC_RTC__
  __assertfail("index < size", file, line, "hc::span::operator[]", 1);
#else
  __assert_fail("index < size", file, line, "hc::span::operator[]");
#endif
}
#endif

}  // namespace detail

// An array whose indices are checked while boundscheck is on. One out of range ends the kernel.
template <class T>
class span {
 public:
  HC_INLINE span(T* data, size_t size) : data_(data), size_(size) {}

  HC_INLINE T* data() const { return data_; }
  HC_INLINE size_t size() const { return size_; }

  HC_INLINE T& operator[](detail::At<long long> index) const {
    if (size_t(index.value) >= size_ && detail::checks_spans()) {
      long long values[] = {index.value, static_cast<long long>(size_)};
      index.announce();
      HC_SERVICE(bounds, index, nullptr, values, 0);
#ifdef HC_REQUESTS
      detail::end_kernel(index.file, index.line);
#endif
    }
    return data_[index.value];
  }

 private:
  T* data_;
  size_t size_;
};

}  // namespace hc

// Yields the condition. If it is false, records a printf-style message, or else the condition's
// text.
#define HC_CHECK(condition, ...) \
  ((condition) ? true : ::hc::detail::failed(HC_HERE, #condition, ##__VA_ARGS__))

// Yields the value, and records it if it is NaN or infinite.
#define HC_FINITE(value) ::hc::detail::finite(HC_HERE, value, #value)
