// NVRTC has printf, assert, malloc and the maths functions built in, but none of the headers that
// ordinary source includes for them. The other files of this folder are those headers.
#pragma once

// As in <cuda/std/cstdint>, which also declares them.
typedef signed char int8_t;
typedef short int16_t;
typedef int int32_t;
typedef unsigned char uint8_t;
typedef unsigned short uint16_t;
typedef unsigned int uint32_t;
typedef long long int64_t;
typedef unsigned long long uint64_t;
typedef long long intptr_t;
typedef unsigned long long uintptr_t;
typedef long long intmax_t;
typedef unsigned long long uintmax_t;

namespace std {
using ::abs, ::ceil, ::cos, ::exp, ::fabs, ::floor, ::fma, ::fmax, ::fmin, ::isinf, ::isnan;
using ::free, ::malloc, ::memcpy, ::memset, ::printf, ::ptrdiff_t, ::size_t;
using ::int16_t, ::int32_t, ::int64_t, ::int8_t, ::intmax_t, ::intptr_t;
using ::isfinite, ::log, ::pow, ::round, ::sin, ::sqrt, ::tan, ::tanh;
using ::uint16_t, ::uint32_t, ::uint64_t, ::uint8_t, ::uintmax_t, ::uintptr_t;
}  // namespace std
