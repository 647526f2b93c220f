// A set of up to 2^24 keys that many threads search and change. A bit above the leaves says that
// its word below may have bits; searches clear those that turn out not to.
#pragma once

#include "../platform.h"
#include "layout.h"

namespace hostcall {

constexpr u32 none = ~0u;

// The first set bit at or after `from`, going round.
HOSTCALL_INLINE u32 next_bit(u64 bits, u32 from) {
  u64 later = bits & ~0ull << from % 64;
  return lowest_bit64(later ? later : bits);
}

// That set, as four levels of 64-bit words.
struct BitTree {
  u64* words;

  // Level 0 is the root, and level 3 has the keys.
  HOSTCALL_INLINE u64* word(u32 level, u32 index) const {
    return words + (0x41041u >> (24 - 6 * level)) + index;
  }

  HOSTCALL_INLINE void insert(u32 key, u32 level = 3) const {
    HOSTCALL_ROLLED
    while (!fetch_or(word(level, key / 64), 1ull << key % 64) && level--) {
      fence();  // a search that sees the parent's bit must not find the word empty and clear it
      key /= 64;
    }
  }

  // The keys share one word.
  HOSTCALL_INLINE void insert_run(u32 key, u32 count) const {
    if (fetch_or(word(3, key / 64), ((1ull << count) - 1) << key % 64)) return;
    fence();  // as in `insert`
    insert(key / 64, 2);
  }

  // Whether it was there.
  HOSTCALL_INLINE bool remove(u32 key, u32 level = 3) const {
    return fetch_and(word(level, key / 64), ~(1ull << key % 64)) >> key % 64 & 1;
  }

  // Also clears the bit above if nothing is left below it, which would slow a later search.
  HOSTCALL_INLINE bool erase(u32 key) const {
    u64 bit = 1ull << key % 64, before = fetch_and(word(3, key / 64), ~bit);
    if (before == bit) prune(3, key / 64);
    return before & bit;
  }

  // For a word that was seen to be empty.
  HOSTCALL_INLINE void prune(u32 level, u32 index) const {
    remove(index, level - 1);
    fence();  // an insert that came before the removal must be seen, and one after sets the bit
    if (load(word(level, index))) insert(index, level - 1);
  }

  // A key under one of the root's bits in `roots`, or `none`. With no salt it is the lowest. Salt
  // spreads contending threads over the root and over 64 neighbouring keys.
  HOSTCALL_INLINE u32 find(u64 roots, u32 salt) const {
    HOSTCALL_ROLLED
    for (u32 level = 0, key = 0;;) {
      u64 bits = load(word(level, key)) & (level ? ~0ull : roots);
      if (bits) {
        key = key * 64 + next_bit(bits, level == 0 ? salt >> 6 : level == 3 ? salt : 0);
        if (++level == 4) return key;
        continue;
      }
      if (level == 0) return none;
      prune(level, key);
      level = key = 0;
    }
  }
};

}  // namespace hostcall
