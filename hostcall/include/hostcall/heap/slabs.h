// Small blocks. A warp's lanes get their promises of slots with one add, and then each finds a bit.
//
// A slab that has free slots is always in some shard's hint or in its class's tree: whoever takes
// its count below full enters it there. Whoever takes its count to zero gives its page back,
// unless it is still in the hint of the shard that made it.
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

HOSTCALL_INLINE bool is_in_makers_hint(Heap& heap, u32 page, PageState state) {
  u64 word = load(&heap.shards[state.maker()].slabs[state.size_class()]);
  return !(word & latch) && Hint{word}.has(page);
}

// For an empty slab. A kernel that follows the frees of another then waits for no new slabs, and
// neither does a thread that frees and allocates in turn.
HOSTCALL_INLINE bool keep_slab(Heap& heap, u32 page, PageState state) {
  if (!is_in_makers_hint(heap, page, state)) return false;
  slab_tree(heap, kept_tree).insert(page);
  // It would be full again by the time that a search came to it.
  if (BitTree with_room = slab_tree(heap, state.size_class()); with_room.erase(page)) {
    fence();  // the hint may have moved on meanwhile
    if (!is_in_makers_hint(heap, page, state)) with_room.insert(page);
  }
  return true;
}

// For whoever has taken `count` off a page's state.
HOSTCALL_OUTLINE void refile_slab(Heap& heap, u32 page, PageState before, u32 count) {
  PageState after{before.word - count};
  if (!after.is_slab()) return;
  u32 size_class = after.size_class();
  u32 slots = class_slots(size_class);
  if (!after.used() && (keep_slab(heap, page, after) || retire_slab(heap, page, after))) return;
  if (before.used() >= slots && after.used() < slots) slab_tree(heap, size_class).insert(page);
}

HOSTCALL_INLINE u32 room_in(PageState state, u32 size_class, u32 slots) {
  bool fits = state.is_slab() && state.size_class() == size_class && state.used() < slots;
  return fits ? slots - state.used() : 0;
}

// The pages may be anything by now. With no promise, each of them has been seen to have no room.
HOSTCALL_INLINE Promise try_slabs(Heap& heap, Hint hint, u32 size_class, u32 wanted) {
  // Warps begin at different slabs, or they would all crowd into the same few slots.
  u32 slots = class_slots(size_class);
  u32 start = warp_slot() * 2654435761u >> 16;
  auto page_at = [&](u32 i) { return hint.first() + ((start + i) & (hint.count() - 1)); };
  HOSTCALL_ROLLED
  for (u32 at = 0; at < hint.count(); at += 4) {
    PageState states[4];  // in one round trip
    for (u32 i = 0; i < 4; i++)
      states[i] = {i < hint.count() ? load(&heap.states[page_at(at + i)]) : 0};
    u32 open = 0;
    for (u32 i = 0; i < 4; i++) open |= u32(room_in(states[i], size_class, slots) != 0) << i;
    HOSTCALL_ROLLED
    for (; open; open &= open - 1) {
      u32 page = page_at(at + lowest_bit(open));
      PageState before{fetch_add(&heap.states[page], wanted)};
      u32 room = room_in(before, size_class, slots);
      u32 count = room < wanted ? room : wanted;
      if (u32 excess = wanted - count)
        refile_slab(heap, page, {fetch_add(&heap.states[page], -u64(excess))}, excess);
      if (count) return {page, u16(before.used()), u16(count)};
    }
  }
  return {};
}

// New slabs: one, two, and then twice as many as last time, or four times if all shards' hints
// would fit in the heap. But 1,024 calls like this one must fill them. Those that stay empty can be
// reclaimed.
HOSTCALL_OUTLINE Hint make_slabs(Context& context, Heap& heap, u32 size_class, u32 last, u32 used) {
  u64 pages = load(&heap.backed_groups) * group_pages;
  bool is_tight = load(&heap.used_pages) > heap.limit_pages / 2;
  u32 count = last < 2 ? last + 1 : 4 * last, most_slots = 1024 * (used > 2 ? used : 2);
  u32 first = none;
  while (count > 1 && (count > Hint::most_slabs || count * class_slots(size_class) > most_slots ||
                       (count > 2 * last && (count - 1) * shard_count > pages) || is_tight))
    count /= 2;
  // Only a heap that is too small for the longest hints grows for more than one slab.
  if (count > 1 && pages <= Hint::most_slabs * shard_count && !heap.has_reserve)
    first = take_pages(context, heap, count, 1);
  else if (count > 1 && count_pages(heap, count) && (first = take_run(heap, count)) == none)
    fetch_add(&heap.used_pages, -u64(count));
  if (first == none) {
    count = 1;
    first = take_pages(context, heap, 1, 1);
  }
  if (first == none) return {};
  fence();
  activate(heap, first, count, size_class, used, shard_index());
  if (count > 1) {
    fence();  // whoever reclaims them must find them active
    slab_tree(heap, spare_tree).insert_run(first + 1, count - 1);
  }
  return Hint::of(first, count);
}

// A slab that fills through a hint stays in its class's tree, and a thousand can. After so many
// looks in vain, a search takes free pages if there are plenty, since its shard waits meanwhile.
constexpr u32 most_full_slabs = 5;

HOSTCALL_INLINE bool has_pages_to_spare(Heap& heap) {
  return load(&heap.used_pages) + group_pages <= load(&heap.backed_groups) * group_pages;
}

// For the thread that holds the latch in `own`, which it gives up: a slab with room, new ones, or
// another shard's.
HOSTCALL_OUTLINE Promise seek_slabs(Context& context, Heap& heap, u64* own, u32 size_class,
                                    u32 wanted) {
  BitTree with_room = slab_tree(heap, size_class);
  // The hint once more: it may have changed and come back, and we must not drop one that has room.
  Hint last{load(own) & ~latch};
  Hint hint = last;
  Promise found;
  HOSTCALL_ROLLED
  for (u32 other = 0, full = 0; !(found = try_slabs(heap, hint, size_class, wanted)).count;) {
    u32 page = none;
    bool leaves_tree = ++full == most_full_slabs && has_pages_to_spare(heap);
    if (!other && !leaves_tree) {
      do page = with_room.find(~0ull, processor() * 37 % 64);
      while (page != none && !with_room.remove(page));
    }
    if (page != none) {
      fence();  // if it looks full now, the free that changes that enters it again
      hint = Hint::of(page, 1);
      continue;
    }
    u32 count = class_slots(size_class) < wanted ? class_slots(size_class) : wanted;
    if (!other && (hint = make_slabs(context, heap, size_class, last.count(), count)).count()) {
      found = {hint.first(), 0, u16(count)};
      break;
    }
    if (leaves_tree) continue;  // the limit allows no new slab, so the tree is needed after all
    if (other == shard_count) break;
    hint = {load(&heap.shards[other++].slabs[size_class]) & ~latch};
  }
  fence();  // whoever follows the hint must find the slabs active
  store(own, found.count ? hint.word : last.word);
  return found;
}

// At least one slot, unless the heap is full.
HOSTCALL_INLINE Promise promise_slots(Context& context, Heap& heap, u32 size_class, u32 wanted) {
  u64* hint = &own_shard(heap).slabs[size_class];
  HOSTCALL_ROLLED
  for (u32 pause = 200;;) {
    u64 seen = load(hint);
    if (seen & latch) {
      nap_and_grow(pause, 4000);
      continue;
    }
    Promise found = try_slabs(heap, {seen}, size_class, wanted);
    if (found.count) return found;
    if (compare_swap(hint, seen, seen | latch) == seen)
      return seek_slabs(context, heap, hint, size_class, wanted);
  }
}

// For a lane that has tried `slot`, whose word was `before`. Ends, because the promise keeps a slot
// free for it.
HOSTCALL_INLINE u32 claim_slot(u64* taken, u32 slots, u32 slot, u64 before) {
  HOSTCALL_ROLLED
  while (before >> slot % 64 & 1) {
    u32 word = slot / 64;
    u64 open;
    HOSTCALL_ROLLED
    while (!(open = ~before & low_bits(slots - word * 64))) {
      word = (word + 1) * 64 < slots ? word + 1 : 0;
      before = load(&taken[word]);
    }
    slot = word * 64 + next_bit(open, slot + lane() * 2);
    before = fetch_or(&taken[word], 1ull << slot % 64);
  }
  return slot;
}

// The block's offset in the heap, or `refused`. The lanes of all size classes keep in step, so that
// their round trips to memory overlap.
HOSTCALL_INLINE u64 take_small(Context& context, Heap& heap, u32 size_class) {
  Group all = group_by(0u), group = all.sharing(size_class);
  Promise promise{};
  u32 slot = 0;
  HOSTCALL_ROLLED
  for (u32 waiting = all.lanes; waiting;) {
    bool waits = waiting >> lane() & 1;
    u32 rank = group.rank();
    if (waits && rank == 0) {
      promise = promise_slots(context, heap, size_class, group.size());
      fetch_add(&own_shard(heap).live_bytes, promise.count * class_bytes(size_class));
    }
    sync_lanes(all.lanes);  // the others must see the slab as their leader does
    u64 word = u64(promise.page) << 32 | u32(promise.first) << 16 | promise.count;
    word = from_lane(all.lanes, word, lowest_bit(group.lanes));
    promise = {u32(word >> 32), u16(word >> 16), u16(word)};
    if (waits) slot = promise.first + rank;
    bool waits_on = waits && promise.count && rank >= promise.count;
    waiting = lanes_where(all.lanes, waits_on);
    // A promise spans at most two words of bits.
    u32 in_odd_word = lanes_where(all.lanes, slot & 64);
    group.lanes &= waits_on ? waiting : ~waiting & (slot & 64 ? in_odd_word : ~in_odd_word);
  }
  // Lanes whose slots are in one word try them together.
  u64* taken = heap.bits[promise.page].taken;
  bool leads = promise.count && group.rank() == 0;
  u64 before = leads ? fetch_or(&taken[slot / 64], low_bits(group.size()) << slot % 64) : 0;
  sync_lanes(all.lanes);
  before = from_lane(all.lanes, before, lowest_bit(group.lanes));
  if (!promise.count) return refused;
  slot = claim_slot(taken, class_slots(size_class), slot, before);
  return promise.page * page_bytes + slot * class_bytes(size_class);
}

// What is left to do for a page, once blocks in it have been given up.
struct Returned {
  PageState before;
  u32 count;  // zero if there is nothing
};

// The lanes whose blocks are in one slab count them together.
HOSTCALL_INLINE Returned return_small(Heap& heap, u64 offset, u32 size_class) {
  u32 page = offset >> page_shift, bytes = class_bytes(size_class);
  u32 slot = u32(offset % page_bytes) / bytes;
  u64* state = &heap.states[page];
  Group group = group_by(reinterpret_cast<u64>(state));
  release_and(&heap.bits[page].taken[slot / 64], ~(1ull << slot % 64));
  sync_lanes(group.lanes);
  u32 count = group.rank() ? 0 : group.size();
  // The bits must be clear before the slots are promised again, or the page is given back.
  PageState before{count ? release_add(state, -u64(count)) : 0};
  if (count) fetch_add(&own_shard(heap).live_bytes, -u64(count * bytes));
  bool was_full = (before.used() + 1ull) * bytes > page_bytes;
  return {before, was_full || before.used() == count ? count : 0};
}

}  // namespace hostcall
