// Finding out from events how far streams have come.
//
// After a fault every query gives the error. But the GPU stops some time before the driver knows,
// and a query in between still tells finished work from unfinished. An earlier one sees too little,
// never too much.
#pragma once

#include "process/process.h"

namespace hostcall {

// A thread's turn at a stream of its context. It begins with the process's mutex held, which it
// lets go of while another thread has the stream, and ends with it held.
class Turn {
 public:
  Turn(WatchedContext& context, const StreamPlace& place, Lock& lock);
  ~Turn();
  Turn(const Turn&) = delete;

  // Null if it has gone while the mutex was not held.
  WatchedContext* context() const { return process().find(key_); }

  // With the mutex held. As Backlog::add.
  Unfinished& add(WatchedContext& context, Unfinished::Kind kind, u32 size = 0);
  CUevent spare_event(WatchedContext& context);  // null if a new one is needed

  // These three are called without it. `event` becomes null if it could not be recorded.
  void record(CUevent& event);
  bool mark(u16 slot, u64 progress);
  void stamp(size_t offset, u64 number);

  // With the mutex held again, for each event that was recorded.
  void attach(WatchedContext& context, u64 index, CUevent event);

  const std::shared_ptr<Stream> stream;
  bool has_met_fault;  // the program may not have yet

 private:
  void await_stream();
  int create(CUevent& event);

  const MarkWriter writer_;
  ContextKey key_;
  CUcontext to_enter_;
  Lock& lock_;
};

// Drops the streams' finished work, and raises their progress. Hold `querying` and no other lock,
// and have the context current, in relaxed capture mode. Returns the error of a query, such as a
// fault.
int poll_context(ContextKey key);

// For a thread of the program that finds no slot free. Hold no lock.
void free_slots(const StreamPlace& place);

}  // namespace hostcall
