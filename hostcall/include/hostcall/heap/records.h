// The records of mallocs and frees in the heap ring. The lanes at one site share a frame.
#pragma once

#include "../frame.h"

namespace hostcall {

// Whether the lanes' blocks are a series, and if so which.
HOSTCALL_INLINE bool find_series(Group group, FrameKind kind, u64 address, u64 size,
                                 Series& series) {
  if (group.size() < series_units) return false;
  u64 first = group.from_leader(address);
  u32 second_lane = lowest_bit(group.lanes & (group.lanes - 1));
  u16 step = from_lane(group.lanes, u32(address), second_lane) - u32(first);
  u16 bytes = group.from_leader(u32(size));
  series = {u32(first), u32(first >> 32) | u32(kind) << 24, u32(step) << 16 | bytes};
  return group.all(address == first + group.rank() * step && size == bytes && !(address >> 56));
}

// A position for the records of the lanes at one site.
struct RecordsClaim {
  Group group;
  Room claimed;
  bool has_room;  // the same in all lanes
};

HOSTCALL_INLINE RecordsClaim claim_records(Ring& ring, u32 site) {
  Group group = group_by(site);
  sync_lanes(group.lanes);  // the leader claims for lanes whose blocks it has not seen
  u32 units = aligned_units(group.size());
  Claim claim{};
  if (group.rank() == 0) claim = claim_position(ring, units);
  claim.at = group.from_leader(claim.at);
  return {group, claim, group.all(group.rank() || has_room(ring, claim, units))};
}

// For any claim, with room or without.
HOSTCALL_INLINE Room await_records(Ring& ring, Group group, Room room) {
  if (group.rank() == 0) room = await_room(ring, room, aligned_units(group.size()), group.size());
  room.at = group.from_leader(room.at);
  return room;
}

// It comes after any fence, which would otherwise wait for these stores to cross the bus.
HOSTCALL_INLINE void write_records(Ring& ring, Group group, Room room, FrameKind kind, u32 site,
                                   void* address, u64 size) {
  sync_lanes(group.lanes);
  Series series{};
  if (find_series(group, kind, reinterpret_cast<u64>(address), size, series))
    kind = FrameKind::series;
  Frame frame =
      begin_frame(ring, group, room, kind, site, aligned_units(group.size()), group.lanes, series);
  if (!frame || kind == FrameKind::series) return;
  Block block = make_block(reinterpret_cast<u64>(address), size);
  frame.put(head_units + group.rank(), block.address_low, block.high, block.size_low);
}

// Calls `placed()` once the record has its position. The leader claims and waits in one step,
// which takes fewer instructions than `claim_records` and then `await_records`.
template <class Placed>
HOSTCALL_INLINE void record_block(Context& context, FrameKind kind, u32 site, void* address,
                                  u64 size, Placed placed) {
  Ring& ring = context.rings[heap_ring];
  Group group = group_by(site);
  sync_lanes(group.lanes);  // the leader reserves for lanes whose blocks it has not seen
  Room room = reserve_together(ring, group, aligned_units(group.size()), group.lanes);
  placed();
  write_records(ring, group, room, kind, site, address, size);
}

}  // namespace hostcall
