// A stream of the program's.
#pragma once

#include "launches/backlog.h"
#include "process/contexts.h"
#include "process/mutex.h"

namespace hostcall {

// A stream that has been given work. The process's mutex is over its members, unless they say
// otherwise.
struct Stream {
  // It outlasts its last owner if a thread has its turn then, since a turn keeps no count.
  static std::shared_ptr<Stream> at(const StreamPlace& place) {
    auto destroy = [](Stream* stream) {
      if (!stream->turn.is_held()) delete stream;
    };
    return {new Stream{place}, destroy};
  }

  const StreamPlace place;
  // A thread has it from a launch until its event, so that the log has the order that the driver
  // has. It is taken under the process's mutex.
  Mutex turn = {};

  // The thread whose turn it is writes these three without that mutex.
  std::atomic<u64> under_way = 0;             // a launch that the driver may not have yet
  std::atomic<CUevent> left_event = nullptr;  // of the backlog's last piece, which lacks it so far
  u8 after_last = 0;                          // what follows its last launch, as the next's flags

  u16 slot = no_slot;
  bool is_listed = false;    // among its context's busy streams
  bool keeps_up = true;      // at its last poll, it had finished more work than it had left
  bool was_queried = false;  // that poll had an event to ask about
  Backlog backlog = {};

  u64 last = 0;              // its last launch
  u32 copying = 0;           // calls that copy, and have not returned
  bool has_copied = false;   // since its last launch
  bool may_be_held = false;  // it has been told to wait for something since its last launch

  // A mark or a stamp takes as much room in a stream's queue as a launch does, and a program may
  // fill that before it lets the stream start. So its progress is compared every so many launches.
  u32 since_compared = 0;
  u64 compared = 0;          // that progress, or zero before the first time
  bool stood_still = false;  // between the last two times
  bool has_moved = false;    // and has got no mark since
};

}  // namespace hostcall
