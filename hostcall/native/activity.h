// Whether a device has said anything, at the cost of a few loads: a program may synchronize often.
#pragma once

#include <hostcall/layout.h>

#include <optional>

namespace hostcall {

// Nothing while a frame waits in the ring, and otherwise a number that changes with each.
inline std::optional<u64> activity(const Header& header, u32 job_shift, RingId id) {
  u64 tail = __atomic_load_n(&header.rings[id].tail, __ATOMIC_ACQUIRE);
  u32 shift = ring_shift(id, job_shift);
  auto* units = reinterpret_cast<const Unit*>(reinterpret_cast<const char*>(&header) +
                                              ring_offset(id, job_shift));
  u32 tag = __atomic_load_n(&units[tail & ((1ull << shift) - 1)].tag, __ATOMIC_ACQUIRE);
  if ((tag & ~frame_start) == lap_tag(tail, shift)) return std::nullopt;
  return tail;
}

}  // namespace hostcall
