// The live blocks of a job, by address.
#pragma once

#include <hostcall/layout.h>
#include <stddef.h>

#include <array>
#include <bit>
#include <optional>
#include <unordered_map>
#include <utility>
#include <vector>

namespace hostcall {

// A block that has not been freed.
struct LiveBlock {
  u64 address, size;
  u32 origin;  // below 2^25 - 1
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
    if (region.touched * 2 >= region.slots.size()) region.rebuild();
    Slot& slot = region.slots[region.find(block.address)];
    std::optional<LiveBlock> old;
    if (slot.live()) {
      old = take(block.address, slot);
    } else {
      region.live++;
      size_++;
      region.touched += !slot.used;
    }
    if (block.size >= large) large_sizes_[block.address] = block.size;
    slot = {u16(block.address), 1, block.size < large ? block.size : large, block.origin,
            block.lane};
    return old;
  }

  std::optional<LiveBlock> remove(u64 address) {
    Region* region = region_of(address, false);
    Slot* slot = region ? &region->slots[region->find(address)] : nullptr;
    if (!slot || !slot->live()) return std::nullopt;
    LiveBlock block = take(address, *slot);
    slot->origin = freed;
    size_--;
    if (!--region->live) {
      regions_.erase(address >> 16);
      recent_[(address >> 16) % recent_.size()] = {};
    } else if (region->live * 64 < region->slots.size()) {
      region->rebuild();
    }
    return block;
  }

  template <class Visit>
  void for_each(Visit visit) const {
    for (const auto& [key, region] : regions_)
      for (Slot slot : region.slots)
        if (slot.live()) visit(block_of(key << 16 | slot.offset, slot));
  }

 private:
  static constexpr u64 large = (1 << 17) - 1;  // this size and above are in `large_sizes_`

  static constexpr u64 freed = (1 << 25) - 1;  // in place of an origin

  // A block, packed into 8 bytes.
  struct Slot {
    u64 offset : 16, used : 1, size : 17, origin : 25, lane : 5;

    bool live() const { return used && origin != freed; }
  };
  static_assert(sizeof(Slot) == 8);

  // Linear probing, at most half full. A freed block keeps its slot, since its address will be
  // back.
  struct Region {
    std::vector<Slot> slots{2};
    size_t live = 0, touched = 0;

    // Blocks are evenly spaced, so folding the offset gives fewer collisions than mixing it would.
    size_t home(u16 offset) const {
      return (offset / 16 + (offset / 16 >> std::countr_zero(slots.size()))) & (slots.size() - 1);
    }

    size_t find(u16 offset) const {
      size_t at = home(offset);
      while (slots[at].used && slots[at].offset != offset) at = (at + 1) & (slots.size() - 1);
      return at;
    }

    void rebuild() {
      size_t count = std::bit_ceil(live * (live < 128 ? 8 : 4));
      for (Slot slot : std::exchange(slots, std::vector<Slot>(count)))
        if (slot.live()) slots[find(slot.offset)] = slot;
      touched = live;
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
    u64 key = address >> 16;
    Recent& recent = recent_[key % recent_.size()];
    if (recent.region && recent.key == key) return recent.region;
    auto found = make ? regions_.try_emplace(key).first : regions_.find(key);
    if (found == regions_.end()) return nullptr;
    recent = {key, &found->second};
    return recent.region;
  }

  // The lanes of one frame are in as many regions as they have size classes.
  struct Recent {
    u64 key;
    Region* region;
  };

  std::unordered_map<u64, Region> regions_;
  std::unordered_map<u64, u64> large_sizes_;
  std::array<Recent, 2048> recent_{};
  size_t size_ = 0;
};

}  // namespace hostcall
