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

// A group that is known to be the calling lane alone, for which most of the work folds away.
struct SingleLane {
  u32 lanes;

  HOSTCALL_INLINE u32 size() const { return 1; }
  HOSTCALL_INLINE u32 rank() const { return 0; }
  HOSTCALL_INLINE u64 from_leader(u64 value) const { return value; }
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
HOSTCALL_INLINE u32 coarse_time() { return u32(now() >> 20) | 1; }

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
};

// `rows` is the group's lanes, or none.
template <class Lanes>
HOSTCALL_INLINE Room reserve_together(Ring& ring, Lanes group, u32 units, u32 rows) {
  Room room{};
  if (group.rank() == 0) room = reserve(ring, units, count_bits(rows));
  room.at = group.from_leader(room.at);
  return room;
}

// Writes the head. Unless the frame is false, the group must then write each remaining unit.
template <class Lanes>
HOSTCALL_INLINE Frame begin_frame(Ring& ring, Lanes group, Room room, FrameKind kind, u32 site,
                                  u32 units, u32 rows) {
  Frame frame{ring.units, room.at, ring.shift};
  if (!frame) return frame;
  u32 rank = group.rank();
  u64 time = now();

  uint3 block = block_index(), size = block_size();
  u32 first = linear_thread() - lane();
  u32 warp = first | (size.x - 1) << 10 | (size.y - 1) << 20;
  u32 label = frame_label(units, kind, site), block_yz = block.y | block.z << 16;
  if (group.size() >= head_units) {
    // One store instruction, so that the head crosses the bus in one piece.
    if (rank < head_units)
      frame.put(rank,
                rank == 0   ? label
                : rank == 1 ? block.x
                            : u32(time),
                rank == 0   ? rows
                : rank == 1 ? block_yz
                            : u32(time >> 32),
                rank == 0   ? room.dropped
                : rank == 1 ? warp
                            : launch_id(),
                rank == 0 ? frame_start : 0);
  } else if (rank == 0) {
    frame.put(0, label, rows, room.dropped, frame_start);
    frame.put(1, block.x, block_yz, warp);
    frame.put(2, u32(time), u32(time >> 32), launch_id());
  }
  return frame;
}

template <class Lanes>
HOSTCALL_INLINE Frame open_frame(Ring& ring, Lanes group, FrameKind kind, u32 site, u32 units,
                                 u32 rows) {
  return begin_frame(ring, group, reserve_together(ring, group, units, rows), kind, site, units,
                     rows);
}

}  // namespace hostcall
