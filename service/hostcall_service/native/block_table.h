// The live blocks of a job, by address, at 16 bytes a slot.
#pragma once

#include <hostcall/layout.h>
#include <stddef.h>

#include <array>
#include <utility>
#include <vector>

namespace hostcall {

struct LiveBlock {
  u64 address : 56;  // zero in a free slot
  u64 size_high : 8;
  u32 size_low;
  u32 origin : 27;
  u32 lane : 5;

  u64 size() const { return u64(size_high) << 32 | size_low; }
};
static_assert(sizeof(LiveBlock) == 16);

// Linear probing, in shards that grow and shrink one at a time, so that none takes long.
class BlockTable {
 public:
  size_t size() const { return size_; }

  void prefetch(u64 address) const {
    const Shard& shard = shards_[hash(address) >> 56];
    __builtin_prefetch(shard.slots.data() + shard.home(address), 1);
  }

  // Returns the block that had this address, or one with no address.
  LiveBlock insert(LiveBlock block) {
    Shard& shard = shards_[hash(block.address) >> 56];
    if (shard.used * 10 >= shard.slots.size() * 7) shard.resize(shard.slots.size() * 2);
    LiveBlock old = std::exchange(shard.slots[shard.find(block.address)], block);
    if (!old.address) shard.used++, size_++;
    return old;
  }

  // Returns the block, or one with no address.
  LiveBlock remove(u64 address) {
    Shard& shard = shards_[hash(address) >> 56];
    size_t hole = shard.find(address), mask = shard.slots.size() - 1;
    LiveBlock found = shard.slots[hole];
    if (!found.address) return found;
    // Pull later blocks back, so that no search stops short of them.
    for (size_t at = hole; shard.slots[at = (at + 1) & mask].address;)
      if (((at - shard.home(shard.slots[at].address)) & mask) >= ((at - hole) & mask))
        shard.slots[hole] = shard.slots[at], hole = at;
    shard.slots[hole] = {};
    shard.used--, size_--;
    if (shard.slots.size() > 256 && shard.used * 16 < shard.slots.size())
      shard.resize(shard.slots.size() / 4);
    return found;
  }

  template <class Visit>
  void for_each(Visit visit) const {
    for (const Shard& shard : shards_)
      for (const LiveBlock& block : shard.slots)
        if (block.address) visit(block);
  }

 private:
  static u64 hash(u64 address) {
    u64 mixed = address * 0x9e3779b97f4a7c15ull;
    return (mixed ^ mixed >> 29) * 0xbf58476d1ce4e5b9ull;
  }

  struct Shard {
    std::vector<LiveBlock> slots{8};
    size_t used = 0;

    size_t home(u64 address) const { return hash(address) >> 24 & (slots.size() - 1); }

    size_t find(u64 address) const {
      size_t at = home(address);
      while (slots[at].address && slots[at].address != address) at = (at + 1) & (slots.size() - 1);
      return at;
    }

    void resize(size_t count) {
      for (const LiveBlock& block : std::exchange(slots, std::vector<LiveBlock>(count)))
        if (block.address) slots[find(block.address)] = block;
    }
  };

  std::array<Shard, 256> shards_;
  size_t size_ = 0;
};

}  // namespace hostcall
