// Finding out from events how far streams have come.
//
// After a fault every query gives the error. But the GPU stops some time before the driver knows,
// and a query in between still tells finished work from unfinished. An earlier one sees too little,
// never too much.
#pragma once

#include "process/process.h"

namespace hostcall {

// Lets go of the process's mutex while another thread has its turn at the stream. Returns the
// context, unless that has gone.
WatchedContext* await_turn(WatchedContext& context, const StreamPlace& place, Lock& lock);

// A thread's turn at a stream of its context. It begins with the process's mutex held and the
// stream free, and needs no lock to end.
class Turn {
 public:
  Turn(WatchedContext& context, const StreamPlace& place);
  ~Turn();
  Turn(const Turn&) = delete;

  // Null if it has gone while the mutex was not held.
  WatchedContext* context() const { return process().find(place_.context); }

  // With the mutex held. As Backlog::add.
  Unfinished& add(WatchedContext& context, Unfinished::Kind kind, u32 size = 0);
  CUevent spare_event(WatchedContext& context);  // null if a new one is needed

  // These three are called without it. `event` becomes null if it could not be recorded.
  void record(CUevent& event);
  bool mark(u16 slot, u64 progress);
  void stamp(size_t offset, u64 number);

  // With the mutex held again, for each event that was recorded.
  void attach(WatchedContext& context, u64 index, CUevent event);
  // Or without it, for the last piece. Whoever next looks at the backlog attaches it.
  void leave(CUevent event) { stream.left_event.store(event, std::memory_order_release); }

  Stream& stream;
  bool has_met_fault;  // the program may not have yet

 private:
  CUevent recorded_with_care(CUevent event);
  void give_up(CUevent event, int status);

  const MarkWriter writer_;
  const StreamPlace& place_;
};

// Drops the streams' finished work, and raises their progress. Hold `querying` and no other lock,
// and have the context current, in relaxed capture mode. Returns the error of a query, such as a
// fault.
int poll_context(ContextKey key);

// For a thread of the program that finds no slot free. Hold no lock.
void free_slots(const StreamPlace& place);

}  // namespace hostcall
