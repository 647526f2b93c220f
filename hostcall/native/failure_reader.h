// Whether a kernel has failed for good, by the job's own look at its failure ring.
#pragma once

#include <hostcall/platform.h>

#include <algorithm>

#include "reading/ring_reader.h"

namespace hostcall {

// Follows the failure ring beside the daemon, which may be away.
class FailureReader {
 public:
  // `at` is how far it has come, from zero.
  FailureReader(const Header& header, u32 shift, u64& at)
      : words_(header.rings[failure_ring]), ring_(&header, failure_ring, shift), at_(at) {}

  bool finds_fatal_failure() {
    while (ring_.written(at_) && ring_.written(at_ + head_units)) {
      auto kind = FailureKind(ring_.unit(at_ + head_units).words[0] & 0xff);
      if (kind == FailureKind::assertion || kind == FailureKind::bounds) return true;
      FrameHead frame{};
      frame.label = ring_.unit(at_).words[0];
      at_ += std::max(frame.units(), head_units);
    }
    if (u64 tail = load(&words_.tail); tail > at_ + ring_.capacity() / 2) at_ = tail;  // lapped
    return false;
  }

 private:
  const RingWords& words_;
  const RingReader ring_;
  u64& at_;
};

}  // namespace hostcall
