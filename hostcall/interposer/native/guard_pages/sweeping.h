// All guarded pools of the process, and having their blocks swept. guarding.cpp is built on it.
#pragma once

#include "guard_pages/guarded_pool.h"
#include "guard_pages/guarding.h"
#include "guard_pages/tally.h"

namespace hostcall {

using Patience = std::chrono::milliseconds;

struct Guarding {
  std::list<GuardedPool> pools;
  std::map<u64, std::unique_ptr<Place>> without_context;  // by the address of the block
  Tally tally;
  u64 overruns = 0;
  bool has_thread = false;
  bool is_held_up = false;  // a wait for the budget has run out, and such work is still there

  GuardedPool* pool_of(ContextKey context) {
    auto found = std::ranges::find(pools, context, &GuardedPool::context);
    return found == pools.end() ? nullptr : &*found;
  }
};
using LockedGuarding = Locked<Guarding>;

// What the allocation table has of the block there. It has no time if that has nothing.
TrackedBlock tracked_at(u64 address);

// Those below take the lock of Guarding, so their caller must not hold it.

std::vector<ContextKey> guarded_contexts(const std::function<bool(GuardedPool&)>& chosen);

// Calls `step` with the pool until it returns true, and lets go of the lock in between. Returns
// whether it has.
bool work_until(ContextKey context, Patience patience,
                const std::function<bool(GuardedPool&)>& step);

// Waits until each freed block is spare, and free for any stream. Returns whether they are.
bool settle(ContextKey context, Need need);

// A thread's work, for a program that has freed a block and then allocates no more, or has ended by
// a signal.
void sweep_in_rounds();

}  // namespace hostcall
