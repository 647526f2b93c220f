// Whether a device has said anything, at the cost of a few loads: a program may synchronize often.
#pragma once

#include <hostcall/layout.h>

#include <optional>

namespace hostcall {

// Nothing while a line or a failure waits in its ring, and otherwise a number that changes with
// each.
inline std::optional<u64> activity(const Header& header, u32 shift) {
  u64 sum = 0;
  for (RingId id : {print_ring, failure_ring}) {
    u64 tail = __atomic_load_n(&header.rings[id].tail, __ATOMIC_ACQUIRE);
    u32 own_shift = ring_shift(id, shift);
    auto* units = reinterpret_cast<const Unit*>(reinterpret_cast<const char*>(&header) +
                                                ring_offset(id, shift));
    u32 tag = __atomic_load_n(&units[tail & ((1ull << own_shift) - 1)].tag, __ATOMIC_ACQUIRE);
    if ((tag & ~frame_start) == lap_tag(tail, own_shift)) return std::nullopt;
    sum += tail;
  }
  return sum;
}

}  // namespace hostcall
