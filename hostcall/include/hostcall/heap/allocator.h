// Blocks of any size, from slabs or from whole pages.
#pragma once

#include "guards.h"
#include "slabs.h"

namespace hostcall {

HOSTCALL_INLINE u64* live_word(Heap& heap, u64 offset) {
  return &heap.bits[offset >> page_shift].live[offset % page_bytes / 16 / 64];
}
HOSTCALL_INLINE u64 live_bit(u64 offset) { return 1ull << offset / 16 % 64; }

HOSTCALL_OUTLINE u64 take_large(Context& context, Heap& heap, u32 pages, u64 alignment) {
  u64* lock = &own_shard(heap).slabs[large_class];
  Group group = group_by(reinterpret_cast<u64>(lock));
  if (group.rank() == 0)
    for (u32 pause = 500; load(lock) || exchange(lock, latch);) nap_and_grow(pause, 20000);
  sync_lanes(group.lanes);
  u32 page = take_pages(context, heap, pages, alignment);
  sync_lanes(group.lanes);
  if (group.rank() == 0) store(lock, 0);
  if (page == none) return refused;
  fence();
  activate(heap, page, 1, large_class, 0, pages);
  fetch_add(&own_shard(heap).live_bytes, pages * page_bytes);
  return page * page_bytes;
}

// Null if there is no room. `alignment` is a power of two, or zero for the usual 16 bytes.
// With a `front`, the block has so many bytes before it, and room for a guard after it.
HOSTCALL_INLINE void* take_block(Context& context, Heap& heap, u64 size, u64 alignment,
                                 u32 front = 0) {
  u64 range = heap.groups * group_bytes;
  if (size > range || alignment > range || alignment & (alignment - 1)) return nullptr;
  if (front) size = front + guarded_end(size);
  if (!size) size = 1;
  // A multiple of the alignment has a class that is one too.
  u64 padded = alignment ? (size + alignment - 1) & -alignment : size;
  u64 offset = padded <= largest_small
                   ? take_small(context, heap, class_of(padded))
                   : take_large(context, heap, (size + page_bytes - 1) >> page_shift, alignment);
  if (offset == refused) return nullptr;
  offset += front;
  fetch_or(live_word(heap, offset), live_bit(offset));
  return heap.base + offset;
}

HOSTCALL_INLINE u64 offset_in(const Heap& heap, const void* block) {
  return reinterpret_cast<u64>(block) - reinterpret_cast<u64>(heap.base);
}

HOSTCALL_INLINE PageState state_at(Heap& heap, u64 offset) {
  return {load(&heap.states[offset >> page_shift])};
}

// The bits of a page that was never used are not zero, or not even backed.
HOSTCALL_INLINE bool could_be_live(PageState state, u64 offset) {
  return offset % 16 == 0 && state.word & PageState::cleared;
}

// Whether the offset is a live block's. If so it no longer is, and the caller must `begin_return`.
HOSTCALL_INLINE bool clear_live_bit(Heap& heap, u64 offset) {
  return could_be_live(state_at(heap, offset), offset) &&
         fetch_and(live_word(heap, offset), ~live_bit(offset)) & live_bit(offset);
}

// Whether the page is a later one of a large block.
HOSTCALL_INLINE bool inside_large(Heap& heap, u32 page) {
  HOSTCALL_ROLLED
  for (u32 first = page; !(load(&heap.free_pages[first / group_pages]) >> first % group_pages & 1);
       first--) {
    PageState state{load(&heap.states[first])};
    if (state.word & PageState::active)
      return !state.is_slab() && first < page && page < first + state.pages();
    if (!first) break;
  }
  return false;
}

// For an offset that is no live block's: whether a block could have begun there.
HOSTCALL_OUTLINE bool was_block(Heap& heap, u64 offset) {
  u32 page = offset >> page_shift;
  u32 within = offset % page_bytes;
  PageState state = state_at(heap, offset);
  if (!(state.word & PageState::cleared) || inside_large(heap, page)) return false;
  if (state.size_class() != large_class) within %= class_bytes(state.size_class());
  return !within || (heap.guards && within >= front_guard && !(within & (within - 1)));
}

// For most small blocks this is all. What the thread did before comes before the block's next use.
HOSTCALL_INLINE Returned begin_return(Heap& heap, u64 offset) {
  PageState state = state_at(heap, offset);
  return state.is_slab() ? return_small(heap, offset, state.size_class()) : Returned{state, 1};
}

// If `begin_return` has left a count.
HOSTCALL_OUTLINE void end_return(Heap& heap, u32 page, PageState before, u32 count) {
  if (before.is_slab()) return refile_slab(heap, page, before, count);
  fence();
  fetch_add(&own_shard(heap).live_bytes, -(before.pages() * page_bytes));
  fetch_add(&heap.states[page], -PageState::active);
  return_pages(heap, page, before.pages());
}

HOSTCALL_INLINE u64 live_bytes(Heap& heap) {
  u64 sum = 0;
  HOSTCALL_ROLLED
  for (Shard& shard : heap.shards) sum += load(&shard.live_bytes);
  return sum >> 63 ? 0 : sum;  // the shards are read at different moments
}

}  // namespace hostcall
