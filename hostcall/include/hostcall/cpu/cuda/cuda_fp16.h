// As much of CUDA's header as it takes to store and print a half.
#pragma once

#include <math.h>

struct __half {
  __half() = default;
  __half(float value) {
    int exponent = value == 0 || !isfinite(value) || ilogbf(value) < -14 ? -14 : ilogbf(value);
    float steps = rintf(ldexpf(fabsf(value), 10 - exponent)) + (exponent + 14) * 1024;
    bits = (signbit(value) ? 0x8000 : 0) | (isnan(value) ? 0x7fff : int(fminf(steps, 0x7c00)));
  }
  operator float() const {
    int exponent = bits >> 10 & 31, fraction = bits & 1023;
    float size = exponent == 31 ? (fraction ? NAN : INFINITY)
                 : exponent     ? ldexpf(fraction + 1024, exponent - 25)
                                : ldexpf(fraction, -24);
    return bits >> 15 ? -size : size;
  }
  unsigned short bits;
};
typedef __half half;
inline __half __float2half(float value) { return value; }
inline float __half2float(__half value) { return value; }
