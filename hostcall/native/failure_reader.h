// Whether a kernel has failed for good, by the job's own look at its failure ring.
#pragma once

#include <hostcall/platform.h>

#include <algorithm>

#include "segment.h"

namespace hostcall {

// Follows the failure ring beside the daemon, which may be away.
class FailureReader {
 public:
  explicit FailureReader(const JobSegment& segment)
      : words_(segment.header().rings[failure_ring]),
        shift_(ring_shift(failure_ring, segment.shift())),
        units_(reinterpret_cast<const Unit*>(reinterpret_cast<char*>(&segment.header()) +
                                             ring_offset(failure_ring, segment.shift()))) {}

  bool finds_fatal_failure() {
    for (Unit head, failure; read(at_, head) && read(at_ + head_units, failure);) {
      auto kind = FailureKind(failure.words[0] & 0xff);
      if (kind == FailureKind::assertion || kind == FailureKind::bounds) return true;
      FrameHead frame{};
      frame.label = head.words[0];
      at_ += std::max(frame.units(), head_units);
    }
    if (u64 tail = load(&words_.tail); tail > at_ + (1ull << shift_) / 2) at_ = tail;  // lapped
    return false;
  }

 private:
  bool read(u64 position, Unit& unit) const {
    unit = load_unit(&units_[position & ((1ull << shift_) - 1)]);
    return (unit.tag & ~frame_start) == lap_tag(position, shift_);
  }

  const RingWords& words_;
  const u32 shift_;
  const Unit* const units_;
  u64 at_ = 0;
};

}  // namespace hostcall
