#include "ledger.h"

namespace hostcall {

void Ledger::prefetch_next(const StoredFrame& frame) {
  WordReader rest{frame.following};
  StoredFrame next{rest.read<FrameHead>(), 0, rest};
  blocks_.prefetch(next.blocks());
}

void Ledger::apply(const StoredFrame& frame, const std::vector<u32>& kernels) {
  prefetch_next(frame);
  time_ = frame.head.time();
  launch_ = frame.head.launch;
  u32 site = frame.head.site();
  if (frame.head.kind() == FrameKind::malloc)
    add(frame, frame.blocks(), site < kernels.size() ? kernels[site] : 0);
  else
    remove(frame.blocks());
}

void Ledger::apply_later(const StoredFrame& frame) {
  prefetch_next(frame);
  apply_later(frame.head.time(), frame.head.launch, frame.blocks());
}

void Ledger::apply_later(u64 time, u32 launch, std::span<const Block> blocks) {
  time_ = time;
  launch_ = launch;
  remove(blocks);
}

// A block that we never saw is older than the job, or from code that is not instrumented.
void Ledger::remove(std::span<const Block> blocks) {
  // Neighbouring lanes mostly free what neighbouring lanes allocated.
  u32 origin = ~0u, lanes = 0;
  u64 bytes = 0;
  blocks_.remove(blocks, [&](const Block&, const LiveBlock& found) {
    if (found.origin != origin) {
      if (lanes) forget(origin, std::exchange(lanes, 0), std::exchange(bytes, 0));
      origin = found.origin;
      __builtin_prefetch(&origins_[origin].head.lanes);
      __builtin_prefetch(&origins_[origin].bytes);
    }
    lanes |= 1u << found.lane;
    bytes += found.size;
  });
  if (lanes) forget(origin, lanes, bytes);
}

void Ledger::add(const StoredFrame& frame, std::span<const Block> blocks, u32 kernel) {
  if (blocks.empty() || blocks.size() != frame.count()) return;
  if (blocks_.size() + blocks.size() > limit_) {
    overfull_ = true;
    return;
  }
  const FrameHead& head = frame.head;
  if (kernel >= kernels_.size()) {
    kernels_.resize(kernel + 1);
    histories_.resize(kernel + 1);
  }
  if (head.site() >= sites_.size()) sites_.resize(head.site() + 1);
  if (free_origins_.empty()) {
    free_origins_.push_back(origins_.size());
    origins_.emplace_back();
  }
  u32 index = free_origins_.back();
  free_origins_.pop_back();

  LaunchAccount& launch = launch_account(kernel, head.launch);
  Origin& origin = origins_[index] = {head, true, &launch, frame.position, 0};
  KernelAccount& account = kernels_[kernel];
  u64 bytes = 0, differences = 0, first_size = blocks[0].size();
  for (auto next = blocks.begin(); next != blocks.end();) {  // by runs in one bar of the histogram
    auto first = next;
    u64 most = std::bit_ceil(first->size()), least = most > 1 ? most / 2 + 1 : 0;
    for (u64 size; next != blocks.end() && (size = next->size()) - least <= most - least; next++)
      bytes += size, differences |= size ^ first_size;
    account.count_size(most, next - first);
  }
  origin.bytes = bytes;
  origin.uniform = !differences;
  account.allocate(blocks.size(), origin.bytes);
  extend_history(kernel);
  launch.allocate(blocks.size(), origin.bytes);
  SiteAccount& site = sites_[head.site()];
  site.touch(launch_);
  if (launch.order > site.last_launch) {
    site.last_launch = launch.order;
    site.launches++;
  }
  site.allocate(blocks.size(), origin.bytes);

  blocks_.insert(blocks, index, head.lanes, [&](const LiveBlock& old) {
    forget(old.origin, 1u << old.lane, old.size);
    exact_ = false;
  });
}

void Ledger::extend_history(u32 kernel) {
  u64 live = kernels_[kernel].live_bytes;
  histories_[kernel].add({time_, live, live});
}

void Ledger::forget(u32 index, u32 lanes, u64 bytes) {
  Origin& origin = origins_[index];
  u32 count = std::popcount(lanes);
  kernels_[origin.launch->kernel].free(count, bytes);
  extend_history(origin.launch->kernel);
  sites_[origin.head.site()].touch(launch_);
  sites_[origin.head.site()].free(count, bytes);
  origin.launch->free(count, bytes);
  origin.bytes -= bytes;
  origin.head.lanes &= ~lanes;
  if (!origin.head.lanes) {
    free_origins_.push_back(index);
    drop_if_spent(*origin.launch);
  }
}

LaunchAccount& Ledger::launch_account(u32 kernel, u32 launch) {
  auto [found, added] = launches_.try_emplace({kernel, launch});
  LaunchAccount& account = found->second;
  if (!added) return account;
  account.kernel = kernel;
  account.launch = launch;
  account.order = ++launch_count_;
  recent_launches_.push_back(&account);
  if (recent_launches_.size() > kept_launches) {
    recent_launches_.front()->recent = false;
    drop_if_spent(*recent_launches_.front());
    recent_launches_.pop_front();
  }
  return account;
}

void Ledger::drop_if_spent(const LaunchAccount& account) {
  if (!account.recent && account.frees == account.mallocs)
    launches_.erase({account.kernel, account.launch});
}

std::vector<LaunchAccount> Ledger::launches() const {
  std::vector<LaunchAccount> found;
  for (auto& [key, account] : launches_) found.push_back(account);
  std::ranges::sort(found, {}, &LaunchAccount::order);
  return found;
}

std::vector<Leak> Ledger::leaks(u64 position, u64 time) const {
  auto wanted = [&](const Origin& o) { return o.position >= position && o.head.time() >= time; };
  auto has_size = [](Leak& leak, u64 size) {
    leak.smallest = std::min(leak.smallest, size);
    leak.largest = std::max(leak.largest, size);
  };
  std::vector<Leak> leaks(sites_.size());
  std::vector<std::map<u64, u32>> launches(sites_.size());
  bool mixed = false;
  for (const Origin& origin : origins_) {
    const FrameHead& head = origin.head;
    if (!head.lanes) continue;
    Leak& leak = leaks[head.site()];
    leak.accumulates |= origin.launch->order != sites_[head.site()].last_launch;
    if (!wanted(origin)) continue;
    leak.blocks += std::popcount(head.lanes);
    leak.bytes += origin.bytes;
    leak.oldest = std::min(leak.oldest, head.time());
    leak.newest = std::max(leak.newest, head.time());
    if (origin.uniform) has_size(leak, origin.bytes / std::popcount(head.lanes));
    mixed |= !origin.uniform;
    launches[head.site()].try_emplace(origin.launch->order, head.launch);
    for (u32 rest = head.lanes; rest && leak.callers.size() < leak_samples; rest &= rest - 1)
      leak.callers.push_back(origin.caller(std::countr_zero(rest)));
  }
  if (mixed)
    blocks_.for_each([&](const LiveBlock& block) {
      const Origin& origin = origins_[block.origin];
      if (wanted(origin)) has_size(leaks[origin.head.site()], block.size);
    });

  for (u32 site = 0; site < leaks.size(); site++) {
    Leak& leak = leaks[site];
    leak.site = site;
    leak.launches = launches[site].size();
    for (auto [order, launch] : launches[site])
      if (leak.first_launches.size() < leak_samples) leak.first_launches.push_back(launch);
    const SiteAccount& account = sites_[site];
    leak.site_launches = account.launches;
    leak.last_rise = account.live_bytes > account.most_held ? account.launches : account.last_rise;
  }
  std::erase_if(leaks, [](const Leak& leak) { return !leak.blocks; });
  return leaks;
}

std::optional<FoundBlock> Ledger::block_holding(u64 address) const {
  std::optional<FoundBlock> found;
  blocks_.for_each([&](const LiveBlock& block) {
    if (address - block.address < std::max<u64>(block.size, 1))
      found = {block.address, block.size, origins_[block.origin].caller(block.lane)};
  });
  return found;
}

}  // namespace hostcall
