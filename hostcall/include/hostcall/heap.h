// malloc and free, with records for the ledger. The order of the heap ring is the order in which
// calls took effect: a malloc takes its position after it has its block, and a free before it lets
// the block go.
#pragma once

#include "failure.h"
#include "heap/allocator.h"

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

// Calls `placed()` once the record has its position. The frame is written after that, because a
// fence would otherwise wait for its stores to cross the bus.
template <class Placed>
HOSTCALL_INLINE void record_block(Context& context, FrameKind kind, u32 site, void* address,
                                  u64 size, Placed placed) {
  Ring& ring = context.rings[heap_ring];
  Group group = group_by(site);
  sync_lanes(group.lanes);  // the leader reserves for lanes whose blocks it has not seen
  bool takes_series = ring.series == series_allowed;
  u32 units = takes_series ? aligned_units(group.size()) : head_units + group.size();
  Room room = reserve_together(ring, group, units, group.lanes);
  placed();
  sync_lanes(group.lanes);
  Series series{};
  if (takes_series && find_series(group, kind, reinterpret_cast<u64>(address), size, series))
    kind = FrameKind::series;
  Frame frame = begin_frame(ring, group, room, kind, site, units, group.lanes, series);
  if (!frame || kind == FrameKind::series) return;
  Block block = make_block(reinterpret_cast<u64>(address), size);
  frame.put(head_units + group.rank(), block.address_low, block.high, block.size_low);
}

HOSTCALL_OUTLINE void report_no_room(Context& context, u32 site, u64 size) {
  Heap* heap = context.chosen_heap;
  if (!heap)
    return report_failure(context, FailureKind::out_of_memory, site, 0, "no room for %llu bytes",
                          &size);
  u64 values[] = {size, live_bytes(*heap), load(&heap->backed_groups) * group_bytes,
                  heap->limit_pages * page_bytes};
  report_failure(context, FailureKind::out_of_memory, site, 0,
                 "no room for %llu bytes: %llu live, %llu reserved, and the limit is %llu", values);
}

// The failure is charged to the site that allocated the block.
HOSTCALL_OUTLINE void report_damage(Context& context, u32 site, void* block) {
  u64 address = reinterpret_cast<u64>(block);
  Damage damage = find_damage(
      address, [=](long long at) { return load(reinterpret_cast<const u64*>(address + at)); });
  if (damage.kind == Damage::none) return;
  u64 values[] = {address, damage.label.size, u64(damage.offset)};
  bool is_known = damage.kind == Damage::in_guard;
  report_failure(context, FailureKind::heap_overrun, is_known ? damage.label.site() : site, 0,
                 is_known
                     ? "the block at %p, of %llu bytes, was written at offset %lld"
                     : "the block at %p, which is freed here, was written at offset -32 to -17",
                 values);
}

// For a pointer into the heap that is about to be freed at `site`.
HOSTCALL_OUTLINE void check_guards(Context& context, Heap& heap, u32 site, void* block) {
  u64 offset = static_cast<char*>(block) - heap.base;
  PageState state = state_at(heap, offset);
  if (could_be_live(state, offset) && load(live_word(heap, offset)) & live_bit(offset) &&
      has_guards(state, offset % page_bytes) && !are_guards_whole(block))
    report_damage(context, site, block);
}

// For an attached job.
HOSTCALL_INLINE void* allocate(Context& context, u32 site, u64 size, u64 alignment) {
  Heap* heap = context.chosen_heap;
  Group group = group_by(site);
  u32 front = heap && heap->guards ? guarded_start(alignment) : 0;
  void* block =
      heap ? take_block(context, *heap, size, alignment, front) : native_malloc(size, alignment);
  if (front && block) write_guards(block, size, site);
  sync_lanes(group.lanes);  // so that lanes of different sizes still share a frame
  if (block) {
    fence();  // after the position of the free that gave this block back
    record_block(context, FrameKind::malloc, site, block, size, [] {});
  } else if (size || heap) {
    report_no_room(context, site, size);
  }
  return block;
}

HOSTCALL_INLINE Heap* owner_of(Context& context, void* block) {
  for (Heap* heap : context.heaps)
    if (heap && u64(static_cast<char*>(block) - heap->base) < heap->groups * group_bytes)
      return heap;
  return nullptr;
}

// For a pointer that is no live block of a heap of ours. `heap` is the one that it points into.
HOSTCALL_OUTLINE void release_unknown(Context& context, Heap* heap, u32 site, void* block) {
  bool attached = context.attached();
  if (!heap && !(attached && context.chosen_heap)) {
    // The fence comes before the position of the malloc that gets this block next.
    if (attached) record_block(context, FrameKind::free, site, block, 0, [] { fence(); });
    return native_free(block);
  }
  if (!attached) return;

  // A block of CUDA's own heap cannot be told from any other foreign pointer, on which CUDA's free
  // would do harm. So it is left alone too.
  bool twice = heap && was_block(*heap, static_cast<char*>(block) - heap->base);
  report_failure(context, twice ? FailureKind::double_free : FailureKind::invalid_free, site, 0,
                 twice  ? "%p is already free"
                 : heap ? "%p is not the start of a block"
                        : "%p is not from this heap",
                 &block);
}

// With or without a job, since blocks outlive the job that made them. Few values are live across
// its calls, since each of those is saved at the start of every free.
HOSTCALL_INLINE void release(Context& context, u32 site, void* block) {
  if (!block) return;
  Heap* heap = owner_of(context, block);
  if (heap && heap->guards && context.attached()) check_guards(context, *heap, site, block);
  u64 offset = heap ? static_cast<char*>(block) - heap->base : 0;
  if (!heap || !clear_live_bit(*heap, offset)) return release_unknown(context, heap, site, block);

  PageState state = state_at(*heap, offset);
  Returned rest;
  auto give = [&] { rest = begin_return(*heap, offset, state); };
  if (context.attached())
    record_block(context, FrameKind::free, site, block, 0, give);
  else
    give();
  if (rest.count) end_return(*heap, offset >> page_shift, rest.before, rest.count);
}

}  // namespace hostcall
