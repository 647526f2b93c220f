// The services that follow a kernel's progress: limits on a site, flush, and warp markers.
#pragma once

#include "failure.h"

namespace hostcall {

// How many threads have come to the site before this one.
HOSTCALL_INLINE u64 count_visit(Context& context, u32 site) {
  Group group = group_by(site);
  u64 before = group.rank() == 0 ? fetch_add(&context.site_words[site], group.size()) : 0;
  return group.from_leader(before) + group.rank();
}

HOSTCALL_INLINE bool among_first(Context& context, u32 site, u64 count) {
  // An old value is only too low, so a site past its limit costs a cached read.
  return peek(&context.site_words[site]) < count && count_visit(context, site) < count;
}

HOSTCALL_INLINE bool on_interval(Context& context, u32 site, u64 count) {
  return count && count_visit(context, site) % count == 0;
}

HOSTCALL_INLINE bool flush_ring(Ring& ring, u64 patience) {
  HOSTCALL_ROLLED
  for (u64 wanted = refused, seen = refused, since = 0;; nap(20000)) {
    // Positions at the head may yet be given up, and then nothing will ever be stored there.
    u64 head = load(&ring.head);
    u64 end = head & latch ? load(&ring.cut) : head;
    if (end < wanted) wanted = end;
    u64 tail = load_host(&ring.host->tail);
    if (tail >= wanted) return true;
    if (tail != seen) {
      seen = tail;
      since = now();
    }
    if (now() - since > patience) return false;
  }
}

HOSTCALL_INLINE bool flush(Context& context) {
  Group group = group_by(0u);
  u32 stored = true;
  sync_lanes(group.lanes);
  if (group.rank() == 0)
    for (Ring& ring : context.rings)
      stored = stored && flush_ring(ring, context.rings[heap_ring].patience);
  return group.from_leader(stored);
}

// Sends a warp marker's name once, through the failure ring. The marker has room only for a hash.
HOSTCALL_OUTLINE void announce_marker(Context& context, u32 site, const char* name, u32 hash) {
  Failure named{u32(FailureKind::marker) | hash << 8, 0, 0};
  write_message(context.rings[failure_ring], Group{1u << lane()}, site, "%s",
                reinterpret_cast<const char*>(&name), &named);
}

HOSTCALL_INLINE void set_marker(Context& context, u32 site, const char* name, u64 hash_and_value) {
  u32 lanes = group_by(0u).lanes;
  u32 slot = warp_slot();
  u32 hash = hash_and_value >> 53;
  if (lane() == lowest_bit(lanes)) {
    store(&context.marking_lanes[slot], lanes);
    store_unit(&context.calls->markers[slot], site | warp_in_block() << 16 | hash << 21,
               u32(hash_and_value), linear_block(), coarse_time());
    u64 bit = 1ull << hash % 64, *announced = &context.site_words[site];
    if (!(peek(announced) & bit) && !(fetch_or(announced, bit) & bit))
      announce_marker(context, site, name, hash);
  }
  sync_lanes(lanes);  // or the others could go on to spin, and never give that lane its turn
}

// For a thread that is ending. Clears the warp marker once all the lanes that set it have ended.
HOSTCALL_INLINE void leave_marker(Context& context) {
  u32 lanes = active_lanes();
  u32 slot = warp_slot();
  if (lane() != lowest_bit(lanes)) return;
  u64 before = fetch_and(&context.marking_lanes[slot], ~u64(lanes));
  if (before && !(before & ~u64(lanes))) store_unit(&context.calls->markers[slot], 0, 0, 0, 0);
}

}  // namespace hostcall
