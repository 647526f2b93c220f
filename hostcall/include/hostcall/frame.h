// Writing a frame: the lanes of a group make one reservation and store its units together.
#pragma once

#include "ring.h"

namespace hostcall {

// Lanes that act together. They may be any lanes of the warp.
struct Group {
  u32 lanes;

  HOSTCALL_INLINE u32 size() const { return count_bits(lanes); }
  HOSTCALL_INLINE u32 rank() const { return count_bits(lanes & ((1u << lane()) - 1)); }

  template <class T>
  HOSTCALL_INLINE T from_leader(T value) const {
    return from_lane(lanes, value, lowest_bit(lanes));
  }

  // The lanes of this group that pass the same value.
  template <class T>
  HOSTCALL_INLINE Group sharing(T value) const {
    return {lanes_with(lanes, value)};
  }

  HOSTCALL_INLINE bool all(bool holds) const { return in_all_lanes(lanes, holds); }

  HOSTCALL_INLINE u32 largest(u32 value) const {
    if (sharing(value).lanes == lanes) return value;
    u32 most = 0;
    for (u32 rest = lanes; rest; rest &= rest - 1) {
      u32 other = from_lane(lanes, value, lowest_bit(rest));
      most = other > most ? other : most;
    }
    return most;
  }
};

// Lanes from different sites can converge inside the runtime, so being active together is not
// enough.
template <class T>
HOSTCALL_INLINE Group group_by(T value) {
  return Group{active_lanes()}.sharing(value);
}

HOSTCALL_INLINE u32 linear_thread() {
  uint3 thread = thread_index(), size = block_size();
  return (thread.z * size.y + thread.y) * size.x + thread.x;
}
HOSTCALL_INLINE u32 warp_in_block() { return linear_thread() / 32; }

HOSTCALL_INLINE u32 linear_block() {
  uint3 block = block_index(), size = grid_size();
  return (block.z * size.y + block.y) * size.x + block.x;
}

// In steps of about a millisecond, and never zero.
constexpr u32 coarse_time_shift = 20;
HOSTCALL_INLINE u32 coarse_time() { return u32(now() >> coarse_time_shift) | 1; }

// A frame's place in its ring. It is false if the frame was dropped.
struct Frame {
  Unit* units;
  u64 at;
  u32 shift;

  HOSTCALL_INLINE explicit operator bool() const { return at != refused; }

  HOSTCALL_INLINE void put(u32 index, u32 a, u32 b, u32 c, u32 start = 0) const {
    u64 position = at + index;
    store_unit(units + (u32(position) & ((1u << shift) - 1)), a, b, c,
               lap_tag(position, shift) | start);
  }

  HOSTCALL_INLINE void put_head(const FrameHead& head) const {
    put(0, head.label, head.lanes, head.dropped, frame_start);
    put(1, head.block_x, head.block_yz, head.warp);
    put(2, head.time_low, head.time_high, head.launch);
  }
};

HOSTCALL_INLINE FrameHead head_of(FrameKind kind, u32 site, u32 units, u32 rows, u32 dropped) {
  u64 time = now();
  uint3 block = block_index(), size = block_size();
  u32 warp = (linear_thread() - lane()) | (size.x - 1) << 10 | (size.y - 1) << 20;
  return {frame_label(units, kind, site),
          rows,
          dropped,
          block.x,
          block.y | block.z << 16,
          warp,
          u32(time),
          u32(time >> 32),
          launch_id()};
}

// `rows` is the group's lanes, or none.
HOSTCALL_INLINE Room reserve_together(Ring& ring, Group group, u32 units, u32 rows) {
  Room room{};
  if (group.rank() == 0) room = reserve(ring, units, count_bits(rows));
  room.at = group.from_leader(room.at);
  return room;
}

// Writes the head, and the series if that is the kind. Unless the frame is false, the group must
// then write each remaining unit of any other kind.
HOSTCALL_INLINE Frame begin_frame(Ring& ring, Group group, Room room, FrameKind kind, u32 site,
                                  u32 units, u32 rows, Series series = {}) {
  Frame frame{ring.units, room.at, ring.shift};
  if (!frame) return frame;
  u32 rank = group.rank();
  FrameHead head = head_of(kind, site, units, rows, room.dropped);
  if (group.size() >= head_units) {
    // One store instruction, so that the head crosses the bus in one piece.
    auto own = [=](u32 a, u32 b, u32 c, u32 d) {
      return rank == 0 ? a : rank == 1 ? b : rank == 2 || kind != FrameKind::series ? c : d;
    };
    if (rank < (kind == FrameKind::series ? series_units : head_units))
      frame.put(rank, own(head.label, head.block_x, head.time_low, series.address_low),
                own(head.lanes, head.block_yz, head.time_high, series.high),
                own(head.dropped, head.warp, head.launch, series.sizes), rank ? 0 : frame_start);
  } else if (rank == 0) {
    frame.put_head(head);
  }
  return frame;
}

HOSTCALL_INLINE Frame open_frame(Ring& ring, Group group, FrameKind kind, u32 site, u32 units,
                                 u32 rows) {
  return begin_frame(ring, group, reserve_together(ring, group, units, rows), kind, site, units,
                     rows);
}

}  // namespace hostcall
