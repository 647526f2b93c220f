// Whether a device has said anything, at the cost of a few loads: a program may synchronize often.
#pragma once

#include "reading/ring_reader.h"

namespace hostcall {

// Nothing while a frame waits in the ring, and otherwise a number that changes with each.
inline std::optional<u64> activity(const Header& header, u32 job_shift, RingId id) {
  u64 tail = __atomic_load_n(&header.rings[id].tail, __ATOMIC_ACQUIRE);
  if (RingReader(&header, id, job_shift).written(tail)) return std::nullopt;
  return tail;
}

}  // namespace hostcall
