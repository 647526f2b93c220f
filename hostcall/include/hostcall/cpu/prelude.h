// CUDA C++ for the host's compiler. The CPU backend puts this before a kernel's source.
#pragma once

#include <assert.h>
#include <math.h>
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include <cstdio>
#include <new>
#include <type_traits>
#include <utility>

#include "thread.h"

// The compiler finds kernels in the assembly by this visibility, which nothing else has.
#define __global__ __attribute__((visibility("protected"), noinline))
#define __device__
#define __host__
#define __constant__
#define __managed__
#define __grid_constant__
#define __forceinline__ inline
#define __noinline__
#define __launch_bounds__(...)
#define __maxnreg__(...)
#define __align__(bytes) __attribute__((aligned(bytes)))
// A block runs on one CPU thread, from start to end.
#define __shared__ thread_local

#define threadIdx (::hostcall::cpu::self.thread)
#define blockIdx (::hostcall::cpu::self.block)
#define blockDim (::hostcall::cpu::self.block_size)
#define gridDim (::hostcall::cpu::self.grid_size)
constexpr int warpSize = 1;

// As on a GPU, the runtime is told when a format comes with no arguments.
extern "C" int __hostcall_printf_alone(const char* format);
namespace std {
using ::__hostcall_printf_alone;
}
#define HOSTCALL_FIRST(first, ...) first
#define HOSTCALL_APPLY(macro, ...) macro(__VA_ARGS__)
#define HOSTCALL_PRINTF_FOR(...) \
  HOSTCALL_APPLY(HOSTCALL_FIRST, __VA_OPT__(printf, ) __hostcall_printf_alone, )
#define printf(format, ...) HOSTCALL_PRINTF_FOR(__VA_ARGS__)(format __VA_OPT__(, ) __VA_ARGS__)

// Renamed as a call of aligned `new` is.
#define __nv_aligned_device_malloc(size, alignment) \
  ::operator new(size, std::align_val_t(alignment))

// ---- Vectors

#define HOSTCALL_VECTORS(name, T)                                    \
  struct alignas(2 * sizeof(T)) name##2 { T x, y; };                 \
  struct alignas(16) name##4 { T x, y, z, w; };                      \
  inline name##2 make_##name##2(T x, T y) { return {x, y}; }         \
  inline name##3 make_##name##3(T x, T y, T z) { return {x, y, z}; } \
  inline name##4 make_##name##4(T x, T y, T z, T w) { return {x, y, z, w}; }
struct int3 {
  int x, y, z;
};
struct float3 {
  float x, y, z;
};
struct double3 {
  double x, y, z;
};
HOSTCALL_VECTORS(int, int)
HOSTCALL_VECTORS(uint, unsigned)
HOSTCALL_VECTORS(float, float)
HOSTCALL_VECTORS(double, double)
#undef HOSTCALL_VECTORS

// ---- Barriers, time and traps

inline void __syncthreads() { hostcall::cpu::barrier(false); }
inline int __syncthreads_count(int vote) { return hostcall::cpu::barrier(vote); }
inline int __syncthreads_or(int vote) { return __syncthreads_count(vote) > 0; }
inline int __syncthreads_and(int vote) { return __syncthreads_count(!vote) == 0; }
inline void __threadfence() { __atomic_thread_fence(__ATOMIC_SEQ_CST); }
inline void __threadfence_block() { __threadfence(); }
inline void __threadfence_system() { __threadfence(); }
[[noreturn]] inline void __trap() { hostcall::cpu::abandon(hostcall::cpu::Outcome::trap); }

// A cycle is a nanosecond.
inline long long clock64() {
  timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec * 1000000000ll + time.tv_nsec;
}
inline void __nanosleep(unsigned nanoseconds) {
  timespec time{0, nanoseconds < 1000000 ? nanoseconds : 1000000};
  nanosleep(&time, nullptr);
}

// ---- Atomics

namespace hostcall::cpu {
template <class T, class Change>
T update(T* word, Change change) {
  T old, value;
  __atomic_load(word, &old, __ATOMIC_RELAXED);
  do value = change(old);
  while (!__atomic_compare_exchange(word, &old, &value, true, __ATOMIC_SEQ_CST, __ATOMIC_RELAXED));
  return old;
}
}  // namespace hostcall::cpu

#define HOSTCALL_ATOMIC(name, result)                                                  \
  template <class T>                                                                   \
  T name(T* word, std::decay_t<T> value) {                                             \
    return hostcall::cpu::update(word, [=](T old) -> T { return (void)old, result; }); \
  }
HOSTCALL_ATOMIC(atomicAdd, old + value)
HOSTCALL_ATOMIC(atomicSub, old - value)
HOSTCALL_ATOMIC(atomicExch, value)
HOSTCALL_ATOMIC(atomicMin, value < old ? value : old)
HOSTCALL_ATOMIC(atomicMax, value > old ? value : old)
HOSTCALL_ATOMIC(atomicAnd, (old & value))
HOSTCALL_ATOMIC(atomicOr, old | value)
HOSTCALL_ATOMIC(atomicXor, old ^ value)
HOSTCALL_ATOMIC(atomicInc, old >= value ? 0 : old + 1)
HOSTCALL_ATOMIC(atomicDec, old == 0 || old > value ? value : old - 1)
#undef HOSTCALL_ATOMIC

template <class T>
T atomicCAS(T* word, std::decay_t<T> expected, std::decay_t<T> value) {
  return hostcall::cpu::update(word, [=](T old) { return old == expected ? value : old; });
}

// ---- Maths that the C library lacks

template <class A, class B, class T = std::common_type_t<A, B>>
std::enable_if_t<std::is_arithmetic_v<T>, T> min(A a, B b) {
  return T(b) < T(a) || a != a ? b : a;
}
template <class A, class B, class T = std::common_type_t<A, B>>
std::enable_if_t<std::is_arithmetic_v<T>, T> max(A a, B b) {
  return T(b) > T(a) || a != a ? b : a;
}
inline float rsqrtf(float x) { return 1 / sqrtf(x); }
inline double rsqrt(double x) { return 1 / sqrt(x); }
inline float __fdividef(float a, float b) { return a / b; }
inline float __saturatef(float x) { return fminf(fmaxf(x, 0), 1); }
#define __expf expf
#define __logf logf
#define __log2f log2f
#define __powf powf
#define __sinf sinf
#define __cosf cosf
inline int __popc(unsigned x) { return __builtin_popcount(x); }
inline int __popcll(unsigned long long x) { return __builtin_popcountll(x); }
inline int __ffs(int x) { return __builtin_ffs(x); }
inline int __clz(int x) { return x ? __builtin_clz(x) : 32; }
inline int __float_as_int(float x) { return __builtin_bit_cast(int, x); }
inline unsigned __float_as_uint(float x) { return __builtin_bit_cast(unsigned, x); }
inline float __int_as_float(int x) { return __builtin_bit_cast(float, x); }
inline float __uint_as_float(unsigned x) { return __builtin_bit_cast(float, x); }
inline long long __double_as_longlong(double x) { return __builtin_bit_cast(long long, x); }
inline double __longlong_as_double(long long x) { return __builtin_bit_cast(double, x); }
template <class T>
T __ldg(const T* address) {
  return *address;
}

// ---- Launching

namespace hostcall::cpu {

// Calls a kernel with an array of pointers to its arguments, as cuLaunchKernel takes them.
template <auto kernel>
struct Thunk;

template <class... Parameter, void (*kernel)(Parameter...)>
struct Thunk<kernel> {
  template <size_t... index>
  static void call(void** arguments, std::index_sequence<index...>) {
    kernel(*static_cast<Parameter*>(arguments[index])...);
  }
  static void run(void** arguments) { call(arguments, std::index_sequence_for<Parameter...>{}); }

  // For each, its size times four plus its kind in KINDS of hostcall/compile/cxx.py. Then zero.
  static constexpr unsigned parameters[] = {
      sizeof(Parameter) * 4 + (std::is_floating_point_v<Parameter> ? 1
                               : std::is_scalar_v<Parameter>       ? 0
                                                                   : 2)...,
      0};

  static constexpr Kernel describe() { return {run, parameters}; }
};

}  // namespace hostcall::cpu
