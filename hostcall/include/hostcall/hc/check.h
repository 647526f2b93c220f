// Checks that record the values.
#pragma once

#include "services.h"

extern "C" {
// A global hook sets it from `attach(boundscheck=...)`.
__device__ bool __hostcall_boundscheck = true;
}

namespace hc {
namespace detail {

template <class... T>
HC_INLINE bool failed(int line, const char*, const char* format, T... values) {
  // The line, the count, and then the values as vprintf takes them.
  alignas(8) char arguments[8 * sizeof...(T) + 8];
  unsigned used = 0;
  auto put = [&](auto value) {
    used = (used + sizeof value - 1) / sizeof value * sizeof value;
    memcpy(arguments + used, &value, sizeof value);
    used += sizeof value;
  };
  put(line);
  put(int(sizeof...(T)));
  (put(promote(values)), ...);
  __hc_check(format, arguments);
  return false;
}

HC_INLINE bool failed(int line, const char* condition) {
  return failed(line, nullptr, "%s", condition);
}

template <class T>
HC_INLINE T finite(int line, T value, const char* expression) {
  bool ok;
  if constexpr (is_any<T, double>())
    ok = fabs(value) <= 0x1.fffffffffffffp1023;
  else
    ok = fabsf(float(value)) <= 0x1.fffffep127f;
  if (!ok) failed(line, nullptr, "%s is %g", expression, value);
  return value;
}

}  // namespace detail

// An array whose indices are checked while boundscheck is on. One out of range ends the kernel.
template <class T>
class span {
 public:
  HC_INLINE span(T* data, size_t size) : data_(data), size_(size) {}

  HC_INLINE T* data() const { return data_; }
  HC_INLINE size_t size() const { return size_; }

  HC_INLINE T& operator[](detail::At<long long> index) const {
    if (size_t(index.value) >= size_ && __hostcall_boundscheck) {
      long long values[] = {index.value, static_cast<long long>(size_)};
      index.announce();
      __hc_bounds(nullptr, values);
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
  ((condition) ? true : ::hc::detail::failed(__LINE__, #condition, ##__VA_ARGS__))

// Yields the value, and records it if it is NaN or infinite.
#define HC_FINITE(value) ::hc::detail::finite(__LINE__, value, #value)
