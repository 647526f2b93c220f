// What hc::call hands to the runtime.
#pragma once

#include "layout.h"

namespace hostcall {

enum class CallStatus : u32 { ok, unknown, mismatch, raised, timeout };

// A signature has the code of its result in its lowest bits, and then that of each argument. The
// codes are the indices of TYPES in hostcall/calls/signature.py.
constexpr u32 code_bits = 5, span_code = 16;

HOSTCALL_INLINE u32 code_at(u64 signature, u32 index) {
  return signature >> code_bits * index & 31;
}

HOSTCALL_INLINE u32 count_arguments(u64 signature) {
  u32 count = 0;
  while (count < max_arguments && code_at(signature, count + 1)) count++;
  return count;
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
