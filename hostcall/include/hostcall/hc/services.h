// What hc:: calls. Where hostcall compiles, those are functions that the passes give a site and
// send to the runtime. All have the shape of vprintf, which stands in for them when a kernel's own
// registers are counted. Elsewhere they are the requests of request_layout.h.
#pragma once

#include "../call_layout.h"
#include "../request_layout.h"

#ifdef __CUDACC__
#define HC_INLINE __device__ __forceinline__
#define HC_CONSTEXPR __host__ __device__ constexpr
#else
#define HC_INLINE inline __attribute__((always_inline))
#define HC_CONSTEXPR constexpr
#endif

#if defined(__CUDACC__) && !defined(__CUDACC_RTC__)
#include <assert.h>
#include <stdio.h>
#include <string.h>
#endif

#if defined(__CUDACC__) && !defined(HOSTCALL_COMPILES)
#define HC_REQUESTS
#else
extern "C" {
__device__ int __hc_check(const char* format, const void* arguments);
__device__ int __hc_bounds(const char*, const void* index_size_line);
__device__ int __hc_first(const char*, const void* count);  // the count is the pointer's value
__device__ int __hc_every(const char*, const void* count);
__device__ int __hc_flush(const char*, const void*);
__device__ int __hc_mark(const char* name, const void* hash_and_value);  // and so are these
__device__ int __hc_call(const char* name, const void* call);

// A global hook sets it from `attach(boundscheck=...)`.
__device__ bool __hostcall_boundscheck = true;
}
#endif

// NVRTC before 12.9 cannot tell a function where it was called.
#ifdef __CUDACC_RTC__
#if !__has_builtin(__builtin_LINE)
#define HC_CALLERS_FILE ""
#define HC_CALLERS_LINE 0
#endif
#endif
#ifndef HC_CALLERS_LINE
#define HC_CALLERS_FILE __builtin_FILE()
#define HC_CALLERS_LINE __builtin_LINE()
#endif

// A macro's place, which every compiler knows.
#ifdef HC_REQUESTS
#define HC_HERE ::hc::detail::At<int>(__LINE__, __FILE__, __LINE__)
#else
#define HC_HERE __LINE__
#endif

struct __half;
struct __nv_bfloat16;

namespace hc::detail {

using hostcall::u32;
using hostcall::u64;

// As std::is_same, which NVRTC does not have.
template <class A, class B>
struct Same {
  static constexpr bool value = false;
};
template <class A>
struct Same<A, A> {
  static constexpr bool value = true;
};
template <class T, class... Any>
HC_CONSTEXPR bool is_any() {
  return (Same<const T, const Any>::value || ...);
}

// An argument that brings its caller's line. The host compiler's line table would name this header,
// or whichever line its optimizer put before, so `announce` writes it into the assembly for the
// pass.
template <class T>
struct At {
  T value;
#ifdef HC_REQUESTS
  const char* file;
  u32 line;
  HC_INLINE At(T value, const char* file = HC_CALLERS_FILE, u32 line = HC_CALLERS_LINE)
      : value(value), file(file), line(line) {}
  HC_INLINE void announce() const {}
#elif defined(__CUDACC__)
  HC_INLINE At(T value) : value(value) {}
  HC_INLINE void announce() const {}
#else
  int line;
  HC_INLINE At(T value, int line = __builtin_LINE()) : value(value), line(line) {}
  HC_INLINE void announce() const {
#ifdef __OPTIMIZE__
    if (__builtin_constant_p(line)) asm volatile("/* hostcall line %c0 */" ::"i"(line));
#endif
  }
#endif
};
using Name = At<const char*>;

#ifdef HC_REQUESTS

// As a template, it is one variable however many files are linked.
template <class = void>
__device__ u32 state;

// `otherwise` is the result with no job.
template <int service, class T>
HC_INLINE int request(const At<T>& at, const char* text, const void* value, int otherwise) {
  if (!(state<> & hostcall::requests_are_served)) return otherwise;
  static const char format[] = {0, 'h', 'c', service};
  volatile hostcall::Request asked{text, value, at.file, at.line, otherwise};
  (printf)(+format, &asked);
  asm volatile("// hc %0" ::"n"(service));  // or two services could share one call
  return asked.result;
}

#define HC_SERVICE(name, at, text, value, otherwise) \
  ::hc::detail::request<int(::hostcall::Service::name)>(at, text, value, otherwise)

HC_INLINE bool checks_spans() { return !(state<> & hostcall::spans_are_unchecked); }

#else

#define HC_SERVICE(name, at, text, value, otherwise) __hc_##name(text, value)

HC_INLINE bool checks_spans() { return __hostcall_boundscheck; }

#endif

// A value as printf takes it.
template <class T>
HC_INLINE auto promote(T value) {
  if constexpr (is_any<T, __half, __nv_bfloat16, float>())
    return double(float(value));
  else if constexpr (__is_enum(T))
    return +static_cast<__underlying_type(T)>(value);
  else
    return +value;
}

}  // namespace hc::detail
