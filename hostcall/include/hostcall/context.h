// The runtime context: what the threads of one device share in its own memory. There is one for
// each device, and it lives as long as the process, because modules and graphs keep its address.
// The job writes it only while the device is idle. Zeros mean that no job is attached.
#pragma once

#include "layout.h"

namespace hostcall {

// A flag in a word's top bit. In a ring's `head` it means closed, and in its `limit` frozen: see
// ring.h. In a word of Shard::slabs it means locked.
constexpr u64 latch = 1ull << 63;

// The writers' side of a ring. The words that every frame touches have cache lines of their own.
struct Ring {
  Unit* units;
  RingWords* host;
  u64 patience;  // nanoseconds without progress before a writer drops; zero drops at once
  u32 shift;
  u16 frame_units, string_bytes;  // at most

  alignas(128) u64 head;

  alignas(128) u64 limit;  // the last tail that anyone read, plus the ring's size
  u64 dropped;             // records; loaded with `limit`

  alignas(128)
      u64 polls;  // raised before and after a writer reads the host's tail, so odd while it does
  u64 closed_at;  // the head when the ring closed
  u64 cut;        // the lowest position that was given up
  u64 abandoned;  // units given up
};

// Failing threads, counted by site and cause.
struct Tally {
  u64 key;  // 1 << 63 | a message's hash << 48 | site << 32 | Failure::cause, or zero if free
  u64 count;
};
constexpr u32 tally_slots = 4096, tallies_per_bit = 8;

// The part of the runtime context that the job reads at every synchronize.
struct Progress {
  u64 open;  // first; a job that closes under a running kernel clears this alone
  Ring rings[note_ring];
  alignas(128) u64 failures;  // the sum of all tallies
  u64 kernel_ending;          // one thread has taken on ending the kernel
  u64 failure_writers;        // groups that are writing a failure's frame
  u64 used_tallies[tally_slots / tallies_per_bit / 64];  // bits that say where to look
};
static_assert(sizeof(Progress) == 1792, "programs that were built earlier have this layout");

struct Heap;

// The whole runtime context.
struct Context : Progress {
  alignas(128) Tally tallies[tally_slots];
  Port* heap_port;
  u64 heap_calls;

  Calls* calls;
  alignas(128) u64 port_states[call_ports];  // see call.h
  u64 site_words[max_sites];  // visits so far, or for a warp marker the names that it has announced
  u64 marking_lanes[marker_slots];  // that set the marker and have not ended

  alignas(128) Heap* chosen_heap;  // what malloc uses; null for CUDA's own
  Heap* heaps[2];                  // these alone are kept from one job to the next

  HOSTCALL_INLINE bool attached() const { return open; }
};

}  // namespace hostcall
