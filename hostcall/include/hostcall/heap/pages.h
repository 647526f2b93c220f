// The pool of pages. Runs within a group are taken without a lock. Longer ones, and growth, take
// one.
#pragma once

#include "../port.h"
#include "bit_tree.h"

namespace hostcall {

constexpr u32 least_growth_groups = 4;
constexpr u64 refusal_time = 100000000;

HOSTCALL_INLINE u32 shard_index() { return processor() % shard_count; }
HOSTCALL_INLINE Shard& own_shard(Heap& heap) { return heap.shards[shard_index()]; }

HOSTCALL_INLINE BitTree slab_tree(const Heap& heap, u32 index) {
  return {heap.slab_trees + u64(index) * heap.slab_tree_words};
}

HOSTCALL_INLINE u64 low_bits(u32 count) { return count < 64 ? (1ull << count) - 1 : ~0ull; }

HOSTCALL_INLINE u32 longest_run(u64 bits) {
  if (!~bits) return 64;
  u64 runs[6] = {bits};  // where those of 1, 2, 4 and so on begin
  for (u32 i = 1; i < 6; i++) runs[i] = runs[i - 1] & runs[i - 1] >> (1 << (i - 1));
  u64 starts = ~0ull;
  u32 length = 0;
  for (u32 i = 6; i--;)
    if (u64 longer = starts & runs[i] >> length) starts = longer, length += 1 << i;
  return length;
}

// The bits at which `length` set bits begin.
HOSTCALL_INLINE u64 run_starts(u64 bits, u32 length) {
  HOSTCALL_ROLLED
  for (u32 have = 1; have < length;) {
    u32 step = have < length - have ? have : length - have;
    bits &= bits >> step;
    have += step;
  }
  return bits;
}

// Enters a group in `run_tree` under its longest run, which was `old`. The new entry comes before
// the old one goes, so that free pages are never out of sight.
HOSTCALL_OUTLINE void reindex_group(Heap& heap, u32 group, u32 old) {
  BitTree runs{heap.run_tree};
  u32 length = longest_run(load(&heap.free_pages[group]));
  if (length == old) return;
  if (length) runs.insert((length - 1) << 18 | group);
  if (!old) return;
  runs.remove((old - 1) << 18 | group);
  fence();  // another thread may have just brought the old length back
  if (longest_run(load(&heap.free_pages[group])) == old) runs.insert((old - 1) << 18 | group);
}

HOSTCALL_OUTLINE void add_free_pages(Heap& heap, u32 page, u32 count) {
  fence();  // their next owner must see their bits cleared
  HOSTCALL_ROLLED
  for (u32 end = page + count; page < end;) {
    u32 at = page % group_pages;
    u32 run = end - page < group_pages - at ? end - page : group_pages - at;
    u64 before = fetch_or(&heap.free_pages[page / group_pages], low_bits(run) << at);
    reindex_group(heap, page / group_pages, longest_run(before));
    page += run;
  }
}

HOSTCALL_INLINE void return_pages(Heap& heap, u32 page, u32 count) {
  add_free_pages(heap, page, count);
  fetch_add(&heap.used_pages, -u64(count));
}

// Returns an empty slab's page to the pool, unless a thread has got to it first.
HOSTCALL_INLINE bool retire_slab(Heap& heap, u32 page, PageState state) {
  if (!state.is_slab() || state.used()) return false;
  if (compare_swap(&heap.states[page], state.word, state.word - PageState::active) != state.word)
    return false;
  slab_tree(heap, state.size_class()).erase(page);  // now, while the page can be nobody else's
  return_pages(heap, page, 1);
  return true;
}

// Retires the empty slabs in `kept_tree` or `spare_tree`. Returns whether there were any.
HOSTCALL_OUTLINE bool reclaim_slabs(Heap& heap, u32 tree) {
  BitTree slabs = slab_tree(heap, tree);
  bool any = false;
  for (u32 page; (page = slabs.find(~0ull, warp_slot())) != none;)
    if (slabs.remove(page)) any |= retire_slab(heap, page, {load(&heap.states[page])});
  return any;
}

// Up to a group's worth of pages, from the group that fits them best.
HOSTCALL_OUTLINE u32 take_run(Heap& heap, u32 count) {
  Shard& shard = own_shard(heap);
  u32 group = load(&shard.group);
  u32 indexed_length = 0, salt = count > 1 ? shard_index() : 0;
  for (;;) {
    u64* word = &heap.free_pages[group];
    u64 before = load(word);
    u64 starts = run_starts(before, count);
    if (starts) {
      u32 at = next_bit(starts, count == 1 ? salt : 0);
      u64 run = low_bits(count) << at;
      u64 seen = count == 1 ? fetch_and(word, ~run) : compare_swap(word, before, before & ~run);
      if (count == 1 ? (seen & run) != 0 : seen == before) {
        store(&shard.group, group);
        reindex_group(heap, group, longest_run(seen));
        return group * group_pages + at;
      }
      // Others are here too. Go on in the same group only for a single page, of which it has many.
      salt = (salt + u32(now()) + lane() + processor() * 32) * 2654435761u >> 16;
      if (count == 1) continue;
    } else if (indexed_length) {
      reindex_group(heap, group, indexed_length);
    }
    u32 key = BitTree{heap.run_tree}.find(~0ull << (count - 1), salt);
    if (key == none) return none;
    group = key % (1 << 18);
    indexed_length = (key >> 18) + 1;
  }
}

// With the lock: has at least `groups` backed. The pages from `keep` up to there become the
// caller's, and the other new ones are free.
HOSTCALL_OUTLINE bool grow(Context& context, Heap& heap, u64 groups, u32 keep) {
  u64 backed = load(&heap.backed_groups);
  u64 most = (heap.limit_pages + group_pages - 1) / group_pages;
  if (groups > most) return false;
  if (groups >= load(&heap.refused_groups) && now() < load(&heap.refused_until)) return false;

  u64 wanted = backed + (backed / 4 > least_growth_groups ? backed / 4 : least_growth_groups);
  wanted = wanted < groups ? groups : wanted > most ? most : wanted;
  u64 patience = context.rings[heap_ring].patience;
  u32 granted = call_port(*context.heap_port, context.heap_calls, groups, wanted, patience);
  if (granted == no_answer || granted < groups) {
    // Or every waiting thread would ask, and wait, in its turn.
    store(&heap.refused_groups, granted == no_answer ? 0 : groups);
    store(&heap.refused_until, now() + (granted == no_answer ? patience : refusal_time));
    return false;
  }
  store(&heap.backed_groups, granted);
  u32 first = backed * group_pages, end = groups * group_pages;
  if (keep > first) add_free_pages(heap, first, keep - first);
  add_free_pages(heap, end, granted * group_pages - end);
  return true;
}

// With the lock: pages from the start of a group whose address is a multiple of `alignment`.
HOSTCALL_OUTLINE u32 take_groups(Context& context, Heap& heap, u32 count, u64 alignment) {
  u64 backed = load(&heap.backed_groups);
  u64 length = (count + group_pages - 1) / group_pages;
  for (u64 start = 0;;) {
    u64 address = reinterpret_cast<u64>(heap.base) + start * group_bytes;
    start += (-address & (alignment - 1)) / group_bytes;
    u64 end = start + length;
    u64 stop = end < backed ? end : backed;
    u64 at = start;
    while (at < stop && !~load(&heap.free_pages[at])) at++;
    if (at < stop) {
      start = at + 1;
      continue;
    }
    // Their entries in the tree stay, until a search finds them to be wrong.
    for (at = start; at < stop && !~compare_swap(&heap.free_pages[at], ~0ull, 0);) at++;
    bool whole = at >= stop;
    if (whole && (end <= backed || grow(context, heap, end, start * group_pages))) {
      add_free_pages(heap, start * group_pages + count, length * group_pages - count);
      return start * group_pages;
    }
    add_free_pages(heap, start * group_pages, (at - start) * group_pages);
    if (whole) return none;
  }
}

HOSTCALL_INLINE bool count_pages(Heap& heap, u32 count) {
  // Look first, so that one huge request cannot make the heap seem full to all the others.
  if (count > 1 && load(&heap.used_pages) + count > heap.limit_pages) return false;
  if (fetch_add(&heap.used_pages, count) + count <= heap.limit_pages) return true;
  fetch_add(&heap.used_pages, -u64(count));
  return false;
}

// The first of `count` consecutive pages, or `none`.
HOSTCALL_OUTLINE u32 take_pages(Context& context, Heap& heap, u32 count, u64 alignment) {
  if (!count_pages(heap, count)) {
    reclaim_slabs(heap, kept_tree);
    reclaim_slabs(heap, spare_tree);
    if (!count_pages(heap, count)) return none;
  }
  bool in_one_group = count <= group_pages && alignment <= page_bytes;
  for (u32 pause = 500;;) {
    u32 page = in_one_group ? take_run(heap, count) : none;
    if (page != none) return page;
    if (load(&heap.growing) || exchange(&heap.growing, 1)) {
      // The holder may have thousands to reclaim.
      if (!reclaim_slabs(heap, kept_tree)) nap_and_grow(pause, 20000);
      continue;
    }
    fence();  // see what the last holder added
    // A burst makes thousands of spare slabs and soon fills them, so they are left if they can be.
    reclaim_slabs(heap, kept_tree);
    if (!in_one_group || heap.has_reserve) reclaim_slabs(heap, spare_tree);
    if (!in_one_group) {
      page = take_groups(context, heap, count, alignment < group_bytes ? group_bytes : alignment);
    } else if ((page = take_run(heap, count)) == none) {
      u32 backed = load(&heap.backed_groups);
      if (grow(context, heap, backed + 1, backed * group_pages)) {
        page = backed * group_pages;
        add_free_pages(heap, page + count, group_pages - count);
      } else if (reclaim_slabs(heap, spare_tree)) {
        page = take_run(heap, count);
      }
    }
    fence();
    store(&heap.growing, 0);
    if (page == none) fetch_add(&heap.used_pages, -u64(count));
    return page;
  }
}

// Makes each of `count` pages that the caller has taken a slab, or one page a large block's first.
// The first has `used` slots promised. A fence must have come between their last owners and this.
HOSTCALL_INLINE void activate(Heap& heap, u32 first, u32 count, u32 size_class, u32 used,
                              u32 pages_or_maker) {
  u64* states = &heap.states[first];
  u64 fresh = 0;  // a bit for each page that was never used
  HOSTCALL_ROLLED
  for (u32 at = 0; at < count; at += 8) {
    u64 words[8];  // in one round trip
    for (u32 i = 0; i < 8; i++) words[i] = at + i < count ? load(&states[at + i]) : ~0ull;
    for (u32 i = 0; i < 8; i++) fresh |= u64(!(words[i] & PageState::cleared)) << (at + i);
  }
  HOSTCALL_ROLLED
  for (u64 rest = fresh; rest; rest &= rest - 1) heap.bits[first + lowest_bit64(rest)] = PageBits{};
  if (fresh) fence();  // whoever sees them active must see that
  u64 state = u64(pages_or_maker) << 42 | PageState::active | u64(size_class) << 32;
  HOSTCALL_ROLLED
  for (u32 i = 0; i < count; i++) {
    fetch_and(&states[i], PageState::cleared | ~0u);
    fetch_add(&states[i], state + (fresh >> i & 1) * PageState::cleared + (i ? 0 : used));
  }
}

}  // namespace hostcall
