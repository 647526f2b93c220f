// Progress marks: numbers that a stream writes to its slot of the launch log as it comes to them.
// They outlast the context and the process. A launch with one on each side is certain.
#pragma once

#include <mutex>
#include <vector>

#include "launches/launch_log.h"
#include "process/contexts.h"

namespace hostcall {

// A stream that has launched.
struct Stream {
  explicit Stream(const StreamPlace& place) : place(place) {}

  const StreamPlace place;
  u16 slot = no_slot;  // under the process's mutex

  // Held through a launch and its marks, so that the log has the order that the driver has. It is
  // taken before the process's mutex, and is over what follows.
  std::mutex turn;
  u64 last = 0;
  void* last_function = nullptr;
  u64 copies = 0;  // of the process, at its last launch
  u64 done_when_seen = 0;
  u32 since_seen = 0;        // launches
  u32 unmarked = 0;          // launches since the last mark
  bool may_be_held = false;  // it has been told to wait for something since its last launch

  // Call it once for each launch. A mark takes as much room in a stream's queue as a launch does,
  // and a program may fill that before it lets the stream start.
  bool stands_still(const StreamSlot& slot);
};

// Where a launch's marks go.
struct MarkPlan {
  bool before, after;
  u8 flags;  // for its record
};

// What a plan depends on.
struct MarkedWork {
  u64 key;  // of its kernel, stack and shape
  bool always_certain, overlaps, precedes_overlap;
  bool is_behind_still_stream = false;
};

// Spends a context's budget of marks. Hold the process's mutex.
class MarkBudget {
 public:
  MarkPlan plan(Stream& stream, const MarkedWork& work, u64 time);

 private:
  bool is_new(u64 key);
  bool affords(u64 time);

  std::vector<u32> seen_ = std::vector<u32>(1 << 16);
  u64 spent_until_ = 0;
  u64 last_stream_ = 0;
};

// Puts marks and stamps into a context's streams.
struct MarkWriter {
  CUdeviceptr log = 0;  // as the device sees it
  CUfunction stamp_kernel = nullptr;

  int mark(const Stream& stream, u16 slot, u64 progress) const;  // returns the driver's status
  void stamp(const Stream& stream, size_t offset, u64 number) const;
};

// Whether `hostcall run` was given --exact.
bool is_exact();

}  // namespace hostcall
