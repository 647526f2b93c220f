// malloc and free, with records for the ledger. The order of the heap ring is the order in which
// calls took effect: a malloc takes its position after it has its block, and a free before it lets
// the block go.
#pragma once

#include "failure.h"
#include "heap/allocator.h"
#include "heap/records.h"

namespace hostcall {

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

// For a pointer into the heap that is about to be freed.
HOSTCALL_INLINE bool is_damaged(Heap& heap, void* block) {
  if (!heap.guards) return false;
  u64 offset = offset_in(heap, block);
  PageState state = state_at(heap, offset);
  return could_be_live(state, offset) && load(live_word(heap, offset)) & live_bit(offset) &&
         has_guards(state, offset % page_bytes) && !are_guards_whole(block);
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
    if (heap && offset_in(*heap, block) < heap->groups * group_bytes) return heap;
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
  bool twice = heap && was_block(*heap, offset_in(*heap, block));
  report_failure(context, twice ? FailureKind::double_free : FailureKind::invalid_free, site, 0,
                 twice  ? "%p is already free"
                 : heap ? "%p is not the start of a block"
                        : "%p is not from this heap",
                 &block);
}

// For a free that has its position, and room or a refusal.
HOSTCALL_INLINE void finish_release(Ring& ring, Heap& heap, Group group, Room room, u32 site,
                                    void* block) {
  u64 offset = offset_in(heap, block);
  Returned rest = begin_return(heap, offset);
  write_records(ring, group, room, FrameKind::free, site, block, 0);
  if (rest.count) end_return(heap, offset >> page_shift, rest.before, rest.count);
}

// `group` and `claimed` are what `release` has left. With no lanes, it has changed nothing.
// Passed as one `RecordsClaim`, they would go through the stack.
HOSTCALL_OUTLINE void release_in_general(Context& context, u32 site, void* block, Group group,
                                         Room claimed) {
  Ring& ring = context.rings[heap_ring];
  Heap* heap = owner_of(context, block);
  if (!group.lanes) {
    if (heap && context.attached() && is_damaged(*heap, block)) report_damage(context, site, block);
    u64 offset = heap ? offset_in(*heap, block) : 0;
    if (!heap || !clear_live_bit(*heap, offset)) return release_unknown(context, heap, site, block);
    if (!context.attached()) {
      Returned rest = begin_return(*heap, offset);
      if (rest.count) end_return(*heap, offset >> page_shift, rest.before, rest.count);
      return;
    }
    RecordsClaim claim = claim_records(ring, site);
    group = claim.group;
    claimed = claim.claimed;
  }
  finish_release(ring, *heap, group, await_records(ring, group, claimed), site, block);
}

// With or without a job, since blocks outlive the job that made them. No value is live across a
// call here, since each of those would go through the stack in every free.
HOSTCALL_INLINE void release(Context& context, u32 site, void* block) {
  if (!block) return;
  Ring& ring = context.rings[heap_ring];
  Heap* heap = owner_of(context, block);
  RecordsClaim claim{};
  if (heap && context.attached() && !is_damaged(*heap, block) &&
      clear_live_bit(*heap, offset_in(*heap, block)))
    claim = claim_records(ring, site);
  if (!claim.has_room) return release_in_general(context, site, block, claim.group, claim.claimed);
  finish_release(ring, *heap, claim.group, claim.claimed, site, block);
}

}  // namespace hostcall
