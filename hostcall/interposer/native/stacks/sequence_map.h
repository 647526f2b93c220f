// A table for keys that come in the same order again and again, as a training step's stacks do.
#pragma once

#include "stacks/key_map.h"

namespace hostcall {

// Each entry remembers which was wanted after it. That one is fetched while the program goes on,
// where a hash table's entry would have left the caches since the last step. No key is zero.
template <class Value>
class SequenceMap {
 public:
  // Null if it has none. It is good until the next `set`.
  const Value* find(u64 key) {
    if (entries_[last_].key != key) {
      u32 guess = entries_[last_].next;
      if (entries_[guess].key != key && !(guess = search(key))) [[unlikely]]
        return nullptr;
      last_ = guess;
      __builtin_prefetch(&entries_[entries_[guess].next]);
    }
    return &entries_[last_].value;
  }

  // What followed the key that was found last, the time before. It may be an empty value.
  const Value& likely_next() const { return entries_[entries_[last_].next].value; }

  [[gnu::noinline]] const Value& set(u64 key, Value value) {
    if (!find(key)) {
      entries_.push_back({key});
      last_ = entries_[last_].next = indices_.set(key, entries_.size() - 1);
    }
    return entries_[last_].value = std::move(value);
  }

  size_t size() const { return entries_.size() - 1; }

 private:
  struct Entry {
    u64 key = 0;
    u32 next = 0;
    Value value = {};
  };

  [[gnu::hot, gnu::noinline]] u32 search(u64 key) {
    auto index = indices_.find(key);
    return index ? entries_[last_].next = *index : 0;
  }

  u32 last_ = 0;
  std::vector<Entry> entries_ = std::vector<Entry>(1);  // the first stands for none
  KeyMap indices_;
};

}  // namespace hostcall
