// Progress marks: numbers that a stream writes to its slot of the launch log as it comes to them.
// They cost the device time and keep launches from overlapping, so they are sparse. They bound the
// launch behind a fault where no event was queried in time, and outlast the process.
#pragma once

#include "launches/stream.h"

namespace hostcall {

constexpr u32 launches_between_marks = 128;

// Puts marks and stamps into a context's streams.
struct MarkWriter {
  CUdeviceptr log = 0;  // as the device sees it
  CUfunction stamp_kernel = nullptr;

  int mark(const Stream& stream, u16 slot, u64 progress) const;  // returns the driver's status
  void stamp(const Stream& stream, size_t offset, u64 number) const;
};

// Whether `hostcall run` was given --exact, which marks every launch.
bool is_exact();

}  // namespace hostcall
