// A hash table for what is looked up at each launch and allocation. Caches are cold by then, and
// std::unordered_map would divide, read three cache lines, and call malloc for each entry.
#pragma once

#include <hostcall/layout.h>

#include <bit>
#include <optional>
#include <span>
#include <utility>
#include <vector>

namespace hostcall {

// From keys that are not zero, to numbers. It probes linearly, and is at most half full.
class KeyMap {
 public:
  struct Entry {
    u64 key;  // zero if it is vacant
    u32 value;
  };

  std::optional<u32> find(u64 key) const {
    const Entry& entry = entries_[place_of(key)];
    return entry.key ? std::optional(entry.value) : std::nullopt;
  }

  // Starts to read what a search for the key will.
  void prefetch(u64 key) const { __builtin_prefetch(&entries_[home_of(key)]); }

  // Returns false, and changes nothing, if it has the key.
  bool add(u64 key, u32 value) {
    if (2 * count_ > mask_) grow();
    Entry& entry = entries_[place_of(key)];
    if (entry.key) return false;
    entry = {key, value};
    count_++;
    return true;
  }

  // Returns the value.
  u32 set(u64 key, u32 value) {
    if (!add(key, value)) entries_[place_of(key)].value = value;
    return value;
  }

  // Removes the key, and returns what it had.
  std::optional<u32> take(u64 key) {
    size_t gap = place_of(key);
    if (!entries_[gap].key) return std::nullopt;
    u32 value = entries_[gap].value;
    // An entry that was pushed past the gap moves back into it.
    for (size_t at = next(gap); entries_[at].key; at = next(at))
      if (((at - home_of(entries_[at].key)) & mask_) >= ((at - gap) & mask_))
        entries_[std::exchange(gap, at)] = entries_[at];
    entries_[gap].key = 0;
    count_--;
    return value;
  }

  std::span<const Entry> entries() const { return entries_; }

 private:
  size_t home_of(u64 key) const { return key * 0x9e3779b97f4a7c15 >> shift_; }
  size_t next(size_t at) const { return (at + 1) & mask_; }
  size_t place_of(u64 key) const {
    size_t at = home_of(key);
    while (entries_[at].key && entries_[at].key != key) at = next(at);
    return at;
  }

  [[gnu::cold, gnu::noinline]] void grow() {
    std::vector<Entry> before = std::exchange(entries_, std::vector<Entry>(2 * entries_.size()));
    mask_ = entries_.size() - 1;
    shift_--;
    for (const Entry& entry : before)
      if (entry.key) entries_[place_of(entry.key)] = entry;
  }

  u32 mask_ = 63, shift_ = std::countl_zero(u64(mask_)), count_ = 0;
  std::vector<Entry> entries_ = std::vector<Entry>(mask_ + 1);
};

}  // namespace hostcall
