// XXH64, so that any tool can check a store. Sizes here are multiples of four bytes.
#pragma once

#include <hostcall/layout.h>

#include <bit>
#include <cstring>

namespace hostcall {

inline u64 checksum(const void* data, size_t size, u64 seed) {
  constexpr u64 p1 = 0x9e3779b185ebca87, p2 = 0xc2b2ae3d27d4eb4f, p3 = 0x165667b19e3779f9,
                p4 = 0x85ebca77c2b2ae63, p5 = 0x27d4eb2f165667c5;
  const char *at = static_cast<const char*>(data), *end = at + size;
  auto next = [&](size_t bytes) {
    u64 value = 0;
    std::memcpy(&value, at, bytes);
    at += bytes;
    return value;
  };
  auto mix = [](u64 state, u64 value) { return std::rotl(state + value * p2, 31) * p1; };

  u64 hash = seed + p5;
  if (size >= 32) {
    u64 a = seed + p1 + p2, b = seed + p2, c = seed, d = seed - p1;
    while (end - at >= 32)
      a = mix(a, next(8)), b = mix(b, next(8)), c = mix(c, next(8)), d = mix(d, next(8));
    hash = std::rotl(a, 1) + std::rotl(b, 7) + std::rotl(c, 12) + std::rotl(d, 18);
    for (u64 state : {a, b, c, d}) hash = (hash ^ mix(0, state)) * p1 + p4;
  }
  hash += size;
  while (end - at >= 8) hash = std::rotl(hash ^ mix(0, next(8)), 27) * p1 + p4;
  if (end - at >= 4) hash = std::rotl(hash ^ next(4) * p1, 23) * p2 + p3;
  hash = (hash ^ hash >> 33) * p2;
  hash = (hash ^ hash >> 29) * p3;
  return hash ^ hash >> 32;
}

}  // namespace hostcall
