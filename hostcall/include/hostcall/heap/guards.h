// Guards: known bytes on both sides of a block, for `heap_guard`.
//
//   padding for alignment | Label | 16 bytes of guard | the block | 32 to 47 bytes of guard
//
// The block's live bit is at its own address, and not at the start of its slot. That tells it from
// one with no guards, and lets code that knows nothing of guards free it.
#pragma once

#include "../platform.h"
#include "layout.h"

namespace hostcall {

constexpr u32 front_guard = 32, rear_guard = 32;
constexpr u64 guard_word = 0xa7c5e3b9d1f3958b;

// What is before the block, as words.
struct Label {
  u64 size, site_and_check;

  HOSTCALL_INLINE static Label of(u64 address, u64 size, u32 site) {
    u64 check = (address ^ size << 20 ^ site) * 0x9e3779b97f4a7c15;
    return {size, check >> 16 << 16 | site};
  }
  HOSTCALL_INLINE u32 site() const { return u16(site_and_check); }
  HOSTCALL_INLINE bool is_whole(u64 address) const {
    return of(address, size, site()).site_and_check == site_and_check;
  }
};

// Where a guarded block begins in its slot. Zero if that could not be in its first page.
HOSTCALL_INLINE u32 guarded_start(u64 alignment) {
  return alignment >= page_bytes ? 0 : alignment > front_guard ? u32(alignment) : front_guard;
}
HOSTCALL_INLINE u64 guarded_end(u64 size) { return (size + 15) / 16 * 16 + rear_guard; }

HOSTCALL_INLINE bool has_guards(PageState state, u32 within_page) {
  return state.is_slab() ? within_page % class_bytes(state.size_class()) : within_page;
}

// The first guard that has been written to.
struct Damage {
  enum Kind { none, in_guard, in_label } kind;
  long long offset;  // from the block's start
  Label label;
};

// `word_at` reads the word at an offset from the block's start.
template <class Read>
HOSTCALL_INLINE Damage find_damage(u64 address, Read word_at) {
  Label label{word_at(-32), word_at(-24)};
  if (!label.is_whole(address)) return {Damage::in_label, -32, label};
  long long rear = label.size & ~7ull, end = guarded_end(label.size);
  HOSTCALL_ROLLED
  for (long long at = -16; at < end; at = at == -8 ? rear : at + 8) {
    u64 changed = word_at(at) ^ guard_word;
    if (at == rear) changed &= ~0ull << label.size % 8 * 8;
    if (changed) return {Damage::in_guard, at + lowest_bit64(changed) / 8, label};
  }
  return {Damage::none, 0, label};
}

// Whether `find_damage` would find none, in two round trips.
HOSTCALL_INLINE bool are_guards_whole(const void* block) {
  auto* words = static_cast<const u64*>(block);
  WordPair label = load_pair(words - 4), front = load_pair(words - 2);
  if (!Label{label.first, label.second}.is_whole(reinterpret_cast<u64>(block))) return false;
  // The first pair begins with the block's last bytes, unless it is the second pair too.
  const u64* last = words + guarded_end(label.first) / 8 - 2;
  WordPair shared = load_pair(words + label.first / 16 * 2), next = load_pair(last - 2),
           end = load_pair(last);
  auto change = [](WordPair pair) {
    return (pair.first ^ guard_word) | (pair.second ^ guard_word);
  };
  u32 own_bits = label.first % 16 * 8;
  u64 low = shared.first ^ guard_word, high = shared.second ^ guard_word;
  return !(change(front) | change(next) | change(end) |
           (own_bits < 64 ? low >> own_bits | high : high >> (own_bits - 64)));
}

HOSTCALL_OUTLINE void write_guards(void* block, u64 size, u32 site) {
  auto* pairs = static_cast<WordPair*>(block);
  Label label = Label::of(reinterpret_cast<u64>(block), size, site);
  pairs[-2] = {label.size, label.site_and_check};
  pairs[-1] = {guard_word, guard_word};
  HOSTCALL_ROLLED
  for (u64 at = size / 16; at < guarded_end(size) / 16; at++) pairs[at] = {guard_word, guard_word};
}

}  // namespace hostcall
