// The live blocks of a job, by address.
#pragma once

#include <hostcall/layout.h>
#include <stddef.h>

#include <bit>
#include <numeric>
#include <optional>
#include <span>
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

  // Neighbours mostly share a cache line of slots, so some stand for all.
  void prefetch(std::span<const Block> blocks) {
    for (size_t at = 0; !blocks.empty() && at < blocks.size() + 3; at += 4) {
      u64 address = blocks[std::min(at, blocks.size() - 1)].address();
      if (Region* region = region_of(address, false))
        __builtin_prefetch(&region->slots[region->home(address)], 1);
    }
  }

  // Returns the block that had this address, if there was one.
  std::optional<LiveBlock> insert(const LiveBlock& block) {
    Region& region = *region_of(block.address, true);
    Slot& slot = region.room_for(block.address);
    std::optional<LiveBlock> old;
    if (slot.live()) {
      old = take(block.address, slot);
    } else {
      region.live++;
      size_++;
      region.touched += !slot.used();
    }
    if (block.size >= large) large_sizes_[block.address] = block.size;
    slot = Slot::of(block);
    return old;
  }

  // Inserts the blocks of a frame, one for each of `lanes`. Calls `replaced(block)` for each that
  // had one of their addresses.
  template <class Replaced>
  void insert(std::span<const Block> blocks, u32 origin, u32 lanes, Replaced replaced) {
    for (auto next = blocks.begin(), end = blocks.end(); next != end;) {
      auto live_block = [&] {
        return LiveBlock{next->address(), next->size(), origin, u32(std::countr_zero(lanes))};
      };
      auto first = next;
      Region& region = *region_of(first->address(), true);
      Slot* slots = region.slots.data();
      // The usual case, with nothing to look up or count for each block.
      if (u64 steps_per_byte = region.steps_per_byte)
        for (u64 key = first->address() >> 16; next != end; next++, lanes &= lanes - 1) {
          LiveBlock block = live_block();
          Slot& slot = slots[u16(block.address) * steps_per_byte >> 32];
          if (block.address >> 16 != key || block.size >= large || slot.live()) break;
          slot = Slot::of(block);
        }
      region.live += next - first;
      size_ += next - first;
      if (next != first) continue;
      if (auto old = insert(live_block())) replaced(*old);
      next++, lanes &= lanes - 1;
    }
  }

  // Calls `removed(named, block)` for those of a frame's addresses that are live.
  template <class Removed>
  void remove(std::span<const Block> blocks, Removed removed) {
    for (size_t next = 0; next < blocks.size();) {
      u64 key = blocks[next].address() >> 16;
      Region* region = region_of(key << 16, false);
      if (!region) {
        next++;
        continue;
      }
      u32 count = 0;
      for (u64 address; next < blocks.size() && (address = blocks[next].address()) >> 16 == key;
           next++) {
        Slot& slot = region->slots[region->find(address)];
        if (!slot.live() || slot.offset() != u16(address)) continue;
        LiveBlock block = take(address, slot);
        slot.word |= freed << 39;
        count++;
        removed(blocks[next], block);
      }
      size_ -= count;
      if (!(region->live -= count)) {
        regions_.erase(key);
        recent_of(key) = {};
      } else if (region->live * 64 < region->slots.size()) {
        region->rebuild(false);
      }
    }
  }

  template <class Visit>
  void for_each(Visit visit) const {
    for (const auto& [key, region] : regions_)
      for (Slot slot : region.slots)
        if (slot.live()) visit(block_of(key << 16 | slot.offset(), slot));
  }

 private:
  static constexpr u64 large = (1 << 17) - 1;  // this size and above are in `large_sizes_`

  static constexpr u64 freed = (1 << 25) - 1;  // in place of an origin

  // A block, packed into 8 bytes.
  // Bit fields would be written in pieces, and a read of the whole would wait for those.
  struct Slot {
    u64 word = 0;  // offset, 16 bits | used, 1 bit | size, 17 bits | lane, 5 bits | origin, 25 bits

    static Slot of(const LiveBlock& block) {
      return {u16(block.address) | 1 << 16 | std::min(block.size, large) << 17 |
              u64(block.lane) << 34 | u64(block.origin) << 39};
    }
    u16 offset() const { return word; }
    bool used() const { return word; }
    u64 size() const { return word >> 17 & large; }
    u32 lane() const { return word >> 34 & 31; }
    u32 origin() const { return word >> 39; }
    bool live() const { return used() && origin() != freed; }
  };
  static_assert(sizeof(Slot) == 8);

  // Linear probing, at most half full. A freed block keeps its slot, since its address will be
  // back. With many blocks at even steps, as a slab has, it is a plain array of a slot for each.
  struct Region {
    std::vector<Slot> slots = std::vector<Slot>(2);
    u32 live = 0, touched = 0;
    u64 steps_per_byte = 0;  // times 2^32, for an array

    // Blocks are evenly spaced, so folding the offset gives fewer collisions than mixing it would.
    size_t home(u16 offset) const {
      if (steps_per_byte) return offset * steps_per_byte >> 32;
      return (offset / 16 + (offset / 16 >> std::countr_zero(slots.size()))) & (slots.size() - 1);
    }

    // In an array, that may be the slot of another offset.
    size_t find(u16 offset) const {
      size_t at = home(offset);
      while (!steps_per_byte && slots[at].used() && slots[at].offset() != offset)
        at = (at + 1) & (slots.size() - 1);
      return at;
    }

    Slot& room_for(u16 offset) {
      if (!steps_per_byte && touched * 2 >= slots.size()) rebuild(true);
      if (Slot& slot = slots[find(offset)]; !slot.live() || slot.offset() == offset) return slot;
      rebuild(false);
      return slots[find(offset)];
    }

    [[gnu::noinline]] void rebuild(bool may_be_array) {
      size_t count = std::bit_ceil(size_t(live) * (live < 128 ? 8 : 4));
      u32 step = may_be_array && live >= 8 ? common_step() : 0;
      bool is_array = step && 0xffff / step < 32 * live;
      steps_per_byte = is_array ? ((1ull << 32) + step - 1) / step : 0;
      for (Slot slot : std::exchange(slots, std::vector<Slot>(is_array ? home(0xffff) + 1 : count)))
        if (slot.live()) slots[find(slot.offset())] = slot;
      touched = live;
    }

    u32 common_step() const {
      u32 step = 0;
      std::optional<int> first;
      for (Slot slot : slots)
        if (slot.live()) {
          if (!first) first = int(slot.offset());
          step = std::gcd(step, u32(std::abs(int(slot.offset()) - *first)));
        }
      return step;
    }
  };

  LiveBlock block_of(u64 address, Slot slot) const {
    return {address, slot.size() < large ? slot.size() : large_sizes_.at(address), slot.origin(),
            slot.lane()};
  }

  LiveBlock take(u64 address, Slot slot) {
    LiveBlock block = block_of(address, slot);
    if (slot.size() == large) large_sizes_.erase(address);
    return block;
  }

  // The lanes of one frame are in as many regions as they have size classes, and the warps of a
  // full GPU in thousands.
  struct Recent {
    u64 key = ~0ull;
    Region* region = nullptr;
  };
  static constexpr size_t most_recent = 1 << 15;

  Recent& recent_of(u64 key) { return recent_[key & (recent_.size() - 1)]; }

  Region* region_of(u64 address, bool make) {
    u64 key = address >> 16;
    Recent& recent = recent_of(key);
    return recent.key == key ? recent.region : look_up(key, make);
  }

  [[gnu::noinline]] Region* look_up(u64 key, bool make) {
    auto found = make ? regions_.try_emplace(key).first : regions_.find(key);
    if (found == regions_.end()) return nullptr;
    if (recent_.size() < std::min(regions_.size(), most_recent))
      recent_.assign(recent_.size() * 4, {});
    return (recent_of(key) = {key, &found->second}).region;
  }

  std::unordered_map<u64, Region> regions_;
  std::unordered_map<u64, u64> large_sizes_;
  std::vector<Recent> recent_ = std::vector<Recent>(32);
  size_t size_ = 0;
};

}  // namespace hostcall
