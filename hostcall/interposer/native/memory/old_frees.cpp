#include "memory/old_frees.h"

#include <map>

#include "stacks/stacks.h"

namespace hostcall {
namespace {

u64 key_of(const FreedBlock& block) { return mixed(mixed(0, block.address), block.size); }

// A set of addresses.
class Ranges {
 public:
  // Returns whether any of them is new.
  bool add(u64 start, u64 end) {
    auto at = starts_.lower_bound(start);
    if (at != starts_.end() && at->second <= start && end <= at->first) return false;
    for (; at != starts_.end() && at->second <= end; at = starts_.erase(at)) {
      start = std::min(start, at->second);
      end = std::max(end, at->first);
    }
    starts_.emplace_hint(at, end, start);
    return true;
  }

 private:
  std::map<u64, u64> starts_;  // by the end of each range. No two touch.
};

}  // namespace

[[gnu::noinline]] void OldFrees::keep(std::span<const FreedBlock> blocks) {
  for (const FreedBlock& block : blocks) places_.prefetch(key_of(block));
  for (const FreedBlock& block : blocks) {
    if (!block.address) continue;
    if (auto place = places_.find(key_of(block))) {
      list_->blocks[*place] = block;
      continue;
    }
    if (list_->count == most_old_frees) make_room();
    list_->blocks[places_.set(key_of(block), list_->count)] = block;
    list_->count.store(list_->count + 1, std::memory_order_release);
  }
}

void OldFrees::make_room() {
  std::vector<FreedBlock> all(list_->blocks, list_->blocks + most_old_frees), kept;
  std::ranges::sort(all, std::greater(), &FreedBlock::freed_at);
  Ranges used_later;
  KeyMap places;
  for (const FreedBlock& block : all)
    if (kept.size() < most_old_frees / 2 &&
        used_later.add(block.address, block.address + block.size)) {
      places.set(key_of(block), kept.size());
      kept.push_back(block);
    }
  std::ranges::copy(kept, list_->blocks);
  list_->count = kept.size();
  places_ = std::move(places);
}

}  // namespace hostcall
