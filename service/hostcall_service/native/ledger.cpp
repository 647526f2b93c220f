#include "ledger.h"

#include <map>

namespace hostcall {

void Ledger::apply(StoredFrame& frame, const std::vector<u32>& kernels) {
  Block rows[32];
  std::span blocks(rows, frame.count());
  for (Block& block : blocks) {
    block = frame.body.read<Block>();
    blocks_.prefetch(block.address());
  }
  u32 site = frame.head.site();
  if (frame.head.kind() == FrameKind::malloc)
    return add(frame, blocks, site < kernels.size() ? kernels[site] : 0);
  // A block that we never saw is older than the attachment, or from code that keeps no books.
  for (const Block& block : blocks)
    if (LiveBlock found = blocks_.remove(block.address()); found.address) forget(found);
}

void Ledger::add(const StoredFrame& frame, std::span<const Block> blocks, u32 account) {
  bool null = std::ranges::any_of(blocks, [](const Block& block) { return !block.address(); });
  if (null || blocks.empty() || blocks_.size() + blocks.size() > max_live_blocks) {
    exact_ = false;
    return;
  }
  if (free_origins_.empty()) free_origins_.push_back(origins_.size()), origins_.emplace_back();
  u32 index = free_origins_.back();
  free_origins_.pop_back();
  Origin& origin = origins_[index] = {frame.head, account, frame.position, 0};
  if (account >= accounts_.size()) accounts_.resize(account + 1);

  Account& books = accounts_[account];
  u32 lanes = frame.head.lanes;
  for (const Block& block : blocks) {
    u64 size = block.size();
    u32 lane = std::countr_zero(lanes);
    lanes &= lanes - 1;
    LiveBlock old = blocks_.insert({block.address(), size >> 32, u32(size), index, lane});
    if (old.address) forget(old), exact_ = false;
    origin.bytes += size;
    books.live_bytes += size;
  }
  books.mallocs += blocks.size();
  books.peak_bytes = std::max(books.peak_bytes, books.live_bytes);
}

void Ledger::forget(const LiveBlock& block) {
  Origin& origin = origins_[block.origin];
  accounts_[origin.account].frees++;
  accounts_[origin.account].live_bytes -= block.size();
  origin.bytes -= block.size();
  origin.head.lanes &= ~(1u << block.lane);
  if (!origin.head.lanes) free_origins_.push_back(block.origin);
}

std::vector<Leak> Ledger::leaks(u64 position, u64 time) const {
  std::map<u32, Leak> sites;
  for (const Origin& origin : origins_) {
    const FrameHead& head = origin.head;
    if (!head.lanes || origin.position < position || head.time() < time) continue;
    Leak& leak = sites[head.site()];
    if (!leak.blocks || head.time() < leak.oldest.time)
      leak.oldest = origin.caller(std::countr_zero(head.lanes));
    leak.site = head.site();
    leak.blocks += std::popcount(head.lanes);
    leak.bytes += origin.bytes;
  }
  std::vector<Leak> found;
  for (auto& [site, leak] : sites) found.push_back(leak);
  return found;
}

std::optional<FoundBlock> Ledger::block_holding(u64 address) const {
  std::optional<FoundBlock> found;
  blocks_.for_each([&](const LiveBlock& block) {
    if (address - block.address < std::max<u64>(block.size(), 1))
      found = {block.address, block.size(), origins_[block.origin].caller(block.lane)};
  });
  return found;
}

}  // namespace hostcall
