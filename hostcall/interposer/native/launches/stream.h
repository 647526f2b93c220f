// A stream of the program's.
#pragma once

#include <condition_variable>

#include "launches/backlog.h"
#include "process/contexts.h"

namespace hostcall {

// A stream that has been given work. The process's mutex is over its members.
struct Stream {
  explicit Stream(const StreamPlace& place) : place(place) {}

  const StreamPlace place;
  // A thread has it from a launch until its event, so that the log has the order that the driver
  // has.
  bool is_taken = false;
  u32 waiting = 0;  // threads, for their turn

  u16 slot = no_slot;
  Backlog backlog;
  bool is_listed = false;  // among its context's busy streams
  bool keeps_up = true;    // at its last poll, it had finished more work than it had left

  u64 last = 0;              // its last launch
  u8 after_last = 0;         // what follows that, as flags for the record of the next
  u32 copying = 0;           // calls that copy, and have not returned
  bool has_copied = false;   // since its last launch
  bool may_be_held = false;  // it has been told to wait for something since its last launch

  // A mark or a stamp takes as much room in a stream's queue as a launch does, and a program may
  // fill that before it lets the stream start. So its progress is compared every so many launches.
  u32 since_compared = 0;
  u64 compared = 0;          // that progress, or zero before the first time
  bool stood_still = false;  // between the last two times
  bool has_moved = false;    // and has got no mark since

  std::condition_variable is_free;
};

}  // namespace hostcall
