// A stream of the program's, and a thread's turn at it.
#pragma once

#include <mutex>

#include "launches/backlog.h"
#include "process/contexts.h"

namespace hostcall {

// A stream that has been given work. The process's mutex is over its members.
struct Stream {
  explicit Stream(const StreamPlace& place) : place(place) {}

  const StreamPlace place;
  // Held through a launch and its event, so that the log has the order that the driver has. It is
  // taken before the process's mutex.
  std::mutex turn;

  u16 slot = no_slot;
  Backlog backlog;
  bool is_listed = false;  // among its context's busy streams
  u64 end_at_catch = 0;    // of its backlog, when the GPU was seen to have stopped

  u64 last = 0;              // its last launch
  u8 after_last = 0;         // what follows that, as flags for the record of the next
  u32 unmarked = 0;          // launches since the last progress mark
  u32 copying = 0;           // calls that copy, and have not returned
  bool has_copied = false;   // since its last launch
  bool may_be_held = false;  // it has been told to wait for something since its last launch

  // It is polled every so often by whoever gives it work, and else by the stream poller.
  u32 since_poll = 0;  // pieces of work
  bool was_polled = false;
  u64 first_at_poll = 0;
  u32 polls_in_vain = 0;

  // A mark or a stamp takes as much room in a stream's queue as a launch does, and a program may
  // fill that before it lets the stream start.
  bool stands_still() const { return polls_in_vain > 1 && backlog.first() == first_at_poll; }
};

}  // namespace hostcall
