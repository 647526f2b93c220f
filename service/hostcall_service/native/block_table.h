// The live blocks of a job, by address.
#pragma once

#include <hostcall/layout.h>
#include <stddef.h>

#include <optional>
#include <unordered_map>
#include <utility>
#include <vector>

namespace hostcall {

struct LiveBlock {
  u64 address, size;
  u32 origin;  // below 2^25
  u32 lane;
};

// A small table for each 64 KiB of addresses. Allocators work in a few such regions at a time, so
// the tables in use stay in the cache, none takes long to grow, and a slot needs only 8 bytes.
class BlockTable {
 public:
  size_t size() const { return size_; }

  void prefetch(u64 address) {
    if (Region* region = region_of(address, false))
      __builtin_prefetch(&region->slots[region->home(address)], 1);
  }

  // Returns the block that had this address, if there was one.
  std::optional<LiveBlock> insert(const LiveBlock& block) {
    Region& region = *region_of(block.address, true);
    if (size_t slots = region.slots.size(); region.used * 2 >= slots)
      region.resize(slots * (slots < 512 ? 4 : 2));
    Slot& slot = region.slots[region.find(block.address)];
    std::optional<LiveBlock> old;
    if (slot.used)
      old = take(block.address, slot);
    else
      region.used++, size_++;
    if (block.size >= large) large_sizes_[block.address] = block.size;
    slot = {u16(block.address), 1, block.size < large ? block.size : large, block.origin,
            block.lane};
    return old;
  }

  std::optional<LiveBlock> remove(u64 address) {
    Region* region = region_of(address, false);
    Slot slot = region ? region->remove(address) : Slot{};
    if (!slot.used) return std::nullopt;
    size_--;
    if (!region->used) {
      regions_.erase(last_key_);
      last_ = nullptr;
    } else if (region->used * 64 < region->slots.size()) {
      region->resize(region->slots.size() / 16);
    }
    return take(address, slot);
  }

  template <class Visit>
  void for_each(Visit visit) const {
    for (const auto& [key, region] : regions_)
      for (Slot slot : region.slots)
        if (slot.used) visit(block_of(key << 16 | slot.offset, slot));
  }

 private:
  static constexpr u64 large = (1 << 17) - 1;  // this size and above are in `large_sizes_`

  struct Slot {
    u64 offset : 16, used : 1, size : 17, origin : 25, lane : 5;
  };
  static_assert(sizeof(Slot) == 8);

  // Linear probing, at most half full.
  struct Region {
    std::vector<Slot> slots{2};
    size_t used = 0;

    size_t home(u16 offset) const { return u32(offset / 16 * 0x9e3779b1u) * slots.size() >> 32; }

    size_t find(u16 offset) const {
      size_t at = home(offset);
      while (slots[at].used && slots[at].offset != offset) at = (at + 1) & (slots.size() - 1);
      return at;
    }

    Slot remove(u16 offset) {
      size_t hole = find(offset), mask = slots.size() - 1;
      Slot found = slots[hole];
      if (!found.used) return found;
      // Pull later blocks back, so that no search stops short of them.
      for (size_t at = hole; slots[at = (at + 1) & mask].used;)
        if (((at - home(slots[at].offset)) & mask) >= ((at - hole) & mask))
          slots[hole] = slots[at], hole = at;
      slots[hole] = {};
      used--;
      return found;
    }

    void resize(size_t count) {
      for (Slot slot : std::exchange(slots, std::vector<Slot>(count)))
        if (slot.used) slots[find(slot.offset)] = slot;
    }
  };

  LiveBlock block_of(u64 address, Slot slot) const {
    return {address, slot.size < large ? slot.size : large_sizes_.at(address), u32(slot.origin),
            u32(slot.lane)};
  }

  LiveBlock take(u64 address, Slot slot) {
    LiveBlock block = block_of(address, slot);
    if (slot.size == large) large_sizes_.erase(address);
    return block;
  }

  Region* region_of(u64 address, bool make) {
    if (last_ && address >> 16 == last_key_) return last_;
    last_key_ = address >> 16;
    auto found = make ? regions_.try_emplace(last_key_).first : regions_.find(last_key_);
    return last_ = found == regions_.end() ? nullptr : &found->second;
  }

  std::unordered_map<u64, Region> regions_;
  std::unordered_map<u64, u64> large_sizes_;
  Region* last_ = nullptr;
  u64 last_key_ = 0;
  size_t size_ = 0;
};

}  // namespace hostcall
