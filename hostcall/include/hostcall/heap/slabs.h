// Small blocks. A warp's lanes get their promises of slots with one add, and then each finds a bit.
//
// A slab that has free slots is always some shard's hint or in its class's tree: whoever takes its
// count below full files it there. Whoever takes its count to zero gives its page back.
#pragma once

#include "../frame.h"
#include "pages.h"

namespace hostcall {

HOSTCALL_INLINE u32 class_of(u32 size) {
  if (size <= 128) return size ? (size - 1) / 16 : 0;
  u32 top = highest_bit(size - 1);
  return top * 4 - 24 + ((size - 1) >> (top - 2));
}

// Slots that are promised to the caller. Small enough to pass between lanes as one word.
struct Promise {
  u32 page;
  u16 first;  // how many were used before, which in a fresh slab is the first free one
  u16 count;
};

HOSTCALL_OUTLINE void return_slots(Heap& heap, u32 page, u32 count) {
  PageState before{fetch_add(&heap.states[page], -u64(count))}, after{before.word - count};
  if (!after.is_slab()) return;
  u32 size_class = after.size_class(), slots = class_slots(size_class);
  if (!after.used()) {
    // A thread that frees and allocates in turn must not make and unmake a slab each time.
    if (u32(load(&own_shard(heap).slabs[size_class])) == page + 1)
      slab_tree(heap, class_count).insert(page);
    else if (retire_slab(heap, page, after))
      return;
  }
  if (before.used() >= slots && after.used() < slots) slab_tree(heap, size_class).insert(page);
}

// The page may be anything by now, or `none`.
HOSTCALL_INLINE Promise try_slab(Heap& heap, u32 page, u32 size_class, u32 wanted) {
  u32 slots = class_slots(size_class);
  auto room = [&](PageState state) {
    bool fits = state.is_slab() && state.size_class() == size_class && state.used() < slots;
    return fits ? slots - state.used() : 0;
  };
  if (page == none || !room({load(&heap.states[page])})) return {};
  PageState before{fetch_add(&heap.states[page], wanted)};
  u32 count = room(before) < wanted ? room(before) : wanted;
  if (count < wanted) return_slots(heap, page, wanted - count);
  return {page, u16(before.used()), u16(count)};
}

// For the thread that holds its shard's latch: a slab with room, a new one, or another shard's.
HOSTCALL_OUTLINE Promise seek_slab(Context& context, Heap& heap, u32 page, u32 size_class,
                                   u32 wanted) {
  BitTree roomy = slab_tree(heap, size_class);
  // The hint once more: it may have changed and come back, and we must not drop one that has room.
  HOSTCALL_ROLLED
  for (;;) {
    if (Promise found = try_slab(heap, page, size_class, wanted); found.count) return found;
    do page = roomy.find(~0ull, processor() * 37 % 64);
    while (page != none && !roomy.remove(page));
    if (page == none) break;
    fence();  // if it looks full now, the free that changes that files it again
  }
  if ((page = take_pages(context, heap, 1, 1)) != none) {
    u32 count = class_slots(size_class) < wanted ? class_slots(size_class) : wanted;
    activate(heap, page, size_class, count, 0);
    return {page, 0, u16(count)};
  }
  HOSTCALL_ROLLED
  for (Shard& other : heap.shards) {
    page = u32(load(&other.slabs[size_class])) - 1;
    if (Promise found = try_slab(heap, page, size_class, wanted); found.count) return found;
  }
  return {};
}

// At least one slot, unless the heap is full.
HOSTCALL_INLINE Promise promise_slots(Context& context, Heap& heap, u32 size_class, u32 wanted) {
  u64* hint = &own_shard(heap).slabs[size_class];
  HOSTCALL_ROLLED
  for (u32 pause = 200;;) {
    u64 seen = load(hint);
    if (seen & latch) {
      nap(pause), pause += pause < 4000 ? pause / 2 : 0;
      continue;
    }
    Promise found = try_slab(heap, u32(seen) - 1, size_class, wanted);
    if (found.count) return found;
    if (compare_swap(hint, seen, seen | latch) != seen) continue;
    found = seek_slab(context, heap, u32(seen) - 1, size_class, wanted);
    fence();  // whoever follows the hint must find the slab active
    store(hint, found.count ? found.page + 1 : seen);
    return found;
  }
}

// Ends, because the promise keeps a slot free for the caller.
HOSTCALL_INLINE u32 claim_slot(u64* taken, u32 slots, u32 slot) {
  HOSTCALL_ROLLED
  for (;;) {
    u32 word = slot / 64;
    u64 before = fetch_or(&taken[word], 1ull << slot % 64);
    if (!(before >> slot % 64 & 1)) return slot;
    u64 open;
    HOSTCALL_ROLLED
    while (!(open = ~before & low_bits(slots - word * 64))) {
      word = (word + 1) * 64 < slots ? word + 1 : 0;
      before = load(&taken[word]);
    }
    slot = word * 64 + next_bit(open, slot + lane() * 2);
  }
}

// The block's offset in the heap, or `refused`.
HOSTCALL_INLINE u64 take_small(Context& context, Heap& heap, u32 size_class) {
  Promise promise{};
  u32 rank;
  HOSTCALL_ROLLED
  for (Group group = group_by(size_class);;) {
    rank = group.rank();
    if (rank == 0) promise = promise_slots(context, heap, size_class, group.size());
    meet(group.lanes);  // the others must see the slab as the leader does
    u64 word =
        group.from_leader(u64(promise.page) << 32 | u32(promise.first) << 16 | promise.count);
    promise = {u32(word >> 32), u16(word >> 16), u16(word)};
    if (!promise.count) return refused;
    group = group.sharing(u32(rank < promise.count));
    if (rank < promise.count) break;
  }
  u32 slot =
      claim_slot(heap.bits[promise.page].taken, class_slots(size_class), promise.first + rank);
  return promise.page * page_bytes + slot * class_bytes(size_class);
}

HOSTCALL_INLINE void give_small(Heap& heap, u64 offset, u32 size_class) {
  u32 page = offset >> page_shift, slot = u32(offset % page_bytes) / class_bytes(size_class);
  fetch_and(&heap.bits[page].taken[slot / 64], ~(1ull << slot % 64));
  fence();  // the bit must be clear before the slot is promised again, or the page given back
  return_slots(heap, page, 1);
}

}  // namespace hostcall
