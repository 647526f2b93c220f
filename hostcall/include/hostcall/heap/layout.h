// A heap: a reserved range of addresses, cut into pages, that the job's agent backs from its start
// as the device asks. A page is a slab of equal small blocks, or part of one large block.
//
// All bookkeeping is in device memory outside the range. A kernel that writes past its block cannot
// damage it, and the range itself may be host memory, where a device has no atomics.
#pragma once

#include "../layout.h"

namespace hostcall {

constexpr u32 page_shift = 16;
constexpr u64 page_bytes = 1ull << page_shift;
constexpr u32 group_pages = 64;  // one word of Heap::free_pages, and the step of growth
constexpr u64 group_bytes = group_pages * page_bytes;
constexpr u32 max_groups = (1 << 16) - 1;

// Classes are the multiples of 16 up to 128, and then four to each doubling.
constexpr u32 class_count = 40;
constexpr u32 large_class = class_count;
constexpr u32 largest_small = 32 << 10;

HOSTCALL_INLINE u32 class_bytes(u32 size_class) {
  return size_class < 8 ? (size_class + 1) * 16 : (size_class % 4 + 5) << (size_class / 4 + 3);
}
HOSTCALL_INLINE u32 class_slots(u32 size_class) {
  return u32(page_bytes) / class_bytes(size_class);
}

// A page's state. Threads with an outdated hint add to the count of any page and then take it back,
// so even the page's owner changes the word only in ways that leave their adds whole.
struct PageState {
  u64 word;

  static constexpr u64 active = 1ull << 40;   // a slab, or the first page of a large block
  static constexpr u64 cleared = 1ull << 41;  // its PageBits have been zeroed

  HOSTCALL_INLINE u32 used() const { return u32(word); }  // slots that are taken or promised
  HOSTCALL_INLINE u32 size_class() const { return u8(word >> 32); }  // kept after release
  HOSTCALL_INLINE u32 pages() const { return word >> 42; }           // of a large block
  HOSTCALL_INLINE u32 maker() const { return word >> 42; }           // the shard, of a slab
  HOSTCALL_INLINE bool is_slab() const { return word & active && size_class() != large_class; }
};

// Which of a page's blocks are in use. All zero whenever the page is free.
struct PageBits {
  // A bit for every 16 bytes, set at the start of each live block. Clearing it is what makes a free
  // valid, so of two frees only one can go on, and no other pointer can.
  u64 live[page_bytes / 16 / 64];
  // A bit for each slot, which stays set until the free has its place in the heap ring.
  u64 taken[page_bytes / 16 / 64];
};

// The slabs to try first: a power of two of them, side by side. A class in great demand gets
// several at once, since warps wait while they are sought.
struct Hint {
  u64 word;

  static constexpr u32 most_slabs = 32;

  HOSTCALL_INLINE static Hint of(u32 first, u32 count) { return {u64(count) << 32 | first}; }
  HOSTCALL_INLINE u32 first() const { return u32(word); }
  HOSTCALL_INLINE u32 count() const { return u8(word >> 32); }
  HOSTCALL_INLINE bool has(u32 page) const { return page - first() < count(); }
};

// Multiprocessors are spread over shards, so that they do not all wait for one slab.
constexpr u32 shard_count = 64;
struct alignas(128) Shard {
  // For each class, a Hint, with the latch while a thread seeks other slabs.
  // The last is only a latch, which keeps all but one warp from seeking large blocks.
  u64 slabs[class_count + 1];
  u64 group;       // to try first for pages
  u64 live_bytes;  // rounded up as they are stored; only the sum over the shards means anything
};

// Slabs that may be empty: those that a hint has kept, and those that were made ahead of need.
constexpr u32 kept_tree = class_count, spare_tree = class_count + 1;

// A BitTree's words above its leaves.
constexpr u32 tree_upper_words = 1 + 64 + 64 * 64;

// The allocator's state for one heap.
struct Heap {
  char* base;  // a multiple of group_bytes
  PageBits* bits;
  u64* states;
  u64* free_pages;
  u64* run_tree;    // groups, by their longest run of free pages
  u64* slab_trees;  // for each class, slabs with free slots; and then the two below
  u32 slab_tree_words;
  u32 groups;  // in the range
  u64 limit_pages;
  u32 guards;       // whether new blocks get them
  u32 has_reserve;  // which is to spare it growth. It is the job's, like all above.

  alignas(128) u64 used_pages;

  alignas(128) u64 growing;  // a lock over the rest
  u64 backed_groups;
  u64 refused_groups, refused_until;  // do not ask for as much again before then

  Shard shards[shard_count];
};

}  // namespace hostcall
