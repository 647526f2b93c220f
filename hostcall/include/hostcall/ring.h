// Taking room in a ring.
//
// One atomic add gives a writer its position, which is also its place in the queue. It may write
// once the position is below `limit`. Giving up must leave no hole, since the daemon would wait at
// it for ever, so writers give up together:
//
//   close   One writer freezes `limit`, then sets `latch` in `head`. The frames that end above the
//           frozen limit are all dropped, and they are the last ones that have positions.
//   drop    Each of their writers counts its units as abandoned. Newcomers see the latch in the
//           result of their add, and have no position to give back.
//   reopen  When all those units are accounted for and the daemon has made room, `head` goes back
//           to the first dropped position.
#pragma once

#include "context.h"
#include "platform.h"

namespace hostcall {

constexpr u64 refused = ~0ull;

// A poll is one writer reading the host's tail, while the others watch `limit`: thousands of warps
// reading across the bus would starve the stores that they are waiting for.
HOSTCALL_INLINE bool try_begin_poll(Ring& ring) {
  u64 polls = load(&ring.polls);
  if (polls & 1 || compare_swap(&ring.polls, polls, polls + 1) != polls) return false;
  fence();  // see what the last poll wrote
  return true;
}

HOSTCALL_INLINE void end_poll(Ring& ring) {
  fence();  // the next poll must see what this one wrote
  fetch_add(&ring.polls, 1);
}

HOSTCALL_INLINE u64 host_limit(const Ring& ring) {
  return load_host(&ring.host->tail) + (1ull << ring.shift);
}

HOSTCALL_INLINE void close_ring(Ring& ring, u64 limit) {
  store_host(&ring.host->overflowed, 1);
  store(&ring.cut, refused);
  store(&ring.abandoned, 0);
  fence();  // whoever sees the frozen limit must add to the cleared counts
  store(&ring.limit, limit | latch);
  store(&ring.closed_at, fetch_or(&ring.head, latch));
}

HOSTCALL_INLINE void abandon_room(Ring& ring, u64 at, u32 units, u64 limit) {
  if (at <= limit) store(&ring.cut, at);  // true of the first dropped frame alone
  fence();                                // the cut must be there when the units add up
  fetch_add(&ring.abandoned, units);
}

HOSTCALL_INLINE void try_reopen(Ring& ring) {
  if (!(load(&ring.limit) & latch)) return;
  u64 abandoned = load(&ring.abandoned);
  fence();
  u64 cut = load(&ring.cut);
  if (cut == refused || cut + abandoned != load(&ring.closed_at)) return;
  u64 limit = host_limit(ring);
  if (limit < cut + (1ull << ring.shift) / 4) return;
  store(&ring.limit, limit);
  fence();  // whoever gets a position must not find the limit still frozen
  exchange(&ring.head, cut);
}

// Returns when a poll has looked at the closed ring since the call began. Dropping without that
// look would lose the first records after the daemon has caught up.
HOSTCALL_INLINE void await_reopen_attempt(Ring& ring) {
  u64 enough = (load(&ring.polls) + 3) & ~1ull;
  while (!try_begin_poll(ring)) {
    if (load(&ring.polls) >= enough) return;
    nap(1000);
  }
  try_reopen(ring);
  end_poll(ring);
}

// Whether the frame ends in another eighth of the ring. Its writer then renews the limit, or all
// warps would stop at the old one once a lap, however much room the daemon has made.
HOSTCALL_INLINE bool renews_limit(const Ring& ring, u64 at, u32 units) {
  return (u32(at) ^ u32(at + units)) >> (ring.shift - 3);
}

HOSTCALL_INLINE void renew_limit(Ring& ring) {
  if (!try_begin_poll(ring)) return;
  if (load(&ring.limit) & latch)
    try_reopen(ring);  // which others expect of any poll
  else
    store(&ring.limit, host_limit(ring));
  end_poll(ring);
}

// Waits until the frame at `at` fits. Returns its position, or `refused`.
HOSTCALL_OUTLINE u64 wait_for_room(Ring& ring, u64 at, u32 units) {
  if (at & latch) {
    await_reopen_attempt(ring);
    at = fetch_add(&ring.head, units);
    if (at & latch) return refused;
  }
  if (renews_limit(ring, at, units)) renew_limit(ring);
  u64 end = at + units;
  u64 seen = 0, since = 0;  // the last limit, and when it came
  for (;;) {
    u64 limit = load(&ring.limit);
    if (end <= (limit & ~latch)) return at;
    if (limit & latch) {
      fence();  // the latch may be older than this position
      if (load(&ring.limit) != limit) continue;
      abandon_room(ring, at, units, limit & ~latch);
      return refused;
    }
    if (limit != seen) {
      seen = limit;
      since = now();
    }
    if (try_begin_poll(ring)) {
      if (load(&ring.limit) == seen) {
        limit = host_limit(ring);
        bool out_of_patience = !ring.patience || (limit == seen && now() - since > ring.patience);
        if (end > limit && out_of_patience)
          close_ring(ring, limit);
        else
          store(&ring.limit, limit);
      }
      end_poll(ring);
      if (limit != seen || !ring.patience) continue;
    }
    u64 behind = (end - seen) / 2;  // further back in the queue, a longer sleep
    nap(500 + u32(behind < 100000 ? behind : 100000) + back_off(since));
  }
}

// What `reserve` gives: a frame's position.
struct Room {
  u64 at;       // or `refused`
  u32 dropped;  // what the frame's head carries
};

// A position that has been taken, and may have no room yet.
struct Claim : Room {
  u64 limit;

  HOSTCALL_INLINE bool fits(u32 units) const { return at + units <= (limit & ~latch); }
};

// The limit only grows, so an old value is safe, and both accesses can travel together.
HOSTCALL_INLINE Claim claim_position(Ring& ring, u32 units) {
  WordPair limit_and_dropped = load_pair(&ring.limit);
  return {{fetch_add(&ring.head, units), u32(limit_and_dropped.second)}, limit_and_dropped.first};
}

// For a claim that may not fit. It waits for room, or counts the frame's `records` as dropped.
HOSTCALL_INLINE Room await_room(Ring& ring, Room claimed, u32 units, u32 records) {
  Room room{wait_for_room(ring, claimed.at, units), claimed.dropped};
  if (room.at == refused)
    fetch_add(&ring.dropped, records);
  else if (claimed.at & latch)
    room.dropped = u32(load(&ring.dropped));
  return room;
}

// Whether its writer may go on at once.
HOSTCALL_INLINE bool has_room(const Ring& ring, const Claim& claim, u32 units) {
  return claim.fits(units) && !renews_limit(ring, claim.at, units);
}

HOSTCALL_INLINE Room reserve(Ring& ring, u32 units, u32 records) {
  Claim claim = claim_position(ring, units);
  return has_room(ring, claim, units) ? Room(claim) : await_room(ring, claim, units, records);
}

}  // namespace hostcall
