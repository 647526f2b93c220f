// A job's ledger: a pure function of the heap ring's frames. Memory follows the live blocks.
#pragma once

#include <hostcall/account.h>

#include <deque>
#include <map>

#include "block_table.h"
#include "history.h"
#include "log.h"
#include "reading/frames.h"

namespace hostcall {

constexpr size_t max_live_blocks = (1 << 25) - 2;  // for LiveBlock::origin
constexpr size_t kept_launches = 4096;             // besides those that still have blocks
constexpr size_t leak_samples = 8;

using KernelAccount = SizedAccount;  // of all launches of a kernel

// The account of one launch.
struct LaunchAccount : Account {
  u32 kernel = 0, launch = 0;
  u64 order = 0;
  bool recent = true;
};

// A thread's call of malloc.
struct Caller {
  u32 site, launch;
  u64 time;
  Index block, thread;
};

// The live blocks of one site.
struct Leak {
  u32 site = 0;
  u64 blocks = 0, bytes = 0, smallest = ~0ull, largest = 0;
  u64 oldest = ~0ull, newest = 0;  // times
  u64 launches = 0;                // that allocated these blocks
  std::vector<u32> first_launches;
  std::vector<Caller> callers;  // a few
  u64 site_launches = 0;        // in which the site has allocated at all
  u64 last_rise = 0;  // the last of those, counted from 1, after which it held more than ever
  bool accumulates = false;  // blocks from before its last launch are still live
};

// A live block, and who allocated it.
struct FoundBlock {
  u64 address, size;
  Caller caller;
};

// The live blocks, and the accounts of kernels, launches and sites.
class Ledger {
 public:
  explicit Ledger(size_t limit) : limit_(std::min(limit, max_live_blocks)) {}
  Ledger(const Ledger&) = delete;

  // A checkpoint is the whole ledger and a few bytes of the caller's, synced when `save` returns.
  // `load` is for a new ledger, which is of no use if it throws. Both are in checkpoint.cpp.
  void save(const std::filesystem::path& path, std::string_view label) const;
  size_t saved_bytes() const;  // roughly
  std::string load(const std::filesystem::path& path);

  // `kernels` gives each site's account. Account 0 takes the sites that it leaves out.
  void apply(const StoredFrame& frame, const std::vector<u32>& kernels);

  // For a frame of a later job on the same heap. An address that it frees, or is given, is
  // no longer a block of ours.
  void apply_later(const StoredFrame& frame);

  // The same for the addresses of one such frame.
  void apply_later(u64 time, u32 launch, std::span<const Block> blocks);

  const BlockTable& blocks() const { return blocks_; }
  size_t live_blocks() const { return blocks_.size(); }
  const std::vector<KernelAccount>& kernels() const { return kernels_; }
  const std::vector<History>& histories() const { return histories_; }  // as the kernels
  std::vector<LaunchAccount> launches() const;                          // oldest first

  // The live blocks allocated at or after this ring position and this time, by site.
  std::vector<Leak> leaks(u64 position, u64 time) const;

  std::optional<FoundBlock> block_holding(u64 address) const;

  // False once a block was past the limit, or was freed by code that is not instrumented.
  bool exact() const { return exact_ && !overfull_; }
  bool overfull() const { return overfull_; }

 private:
  // What the blocks of one frame have in common. `head.lanes` are those that still live.
  struct Origin {
    FrameHead head;
    bool uniform;           // in size
    LaunchAccount* launch;  // stale once no lane lives
    u64 position, bytes;

    Caller caller(u32 lane) const {
      return {head.site(), head.launch, head.time(), block_of(head), thread_of(head, lane)};
    }
  };

  // The account of one call of malloc in the source.
  struct SiteAccount : Account {
    u64 launches = 0, last_launch = 0, last_rise = 0, most_held = 0, touched_by = 0;

    // Before each change. It looks between launches, since the peak within one depends on how its
    // warps are scheduled.
    void touch(u64 launch) {
      if (std::exchange(touched_by, launch) != launch && live_bytes > most_held) {
        most_held = live_bytes;
        last_rise = launches;
      }
    }
  };

  void prefetch_next(const StoredFrame& frame);
  void add(const StoredFrame& frame, std::span<const Block> blocks, u32 kernel);
  void remove(std::span<const Block> blocks);
  void extend_history(u32 kernel);
  void forget(u32 origin, u32 lanes, u64 bytes);  // of blocks that are freed together
  LaunchAccount& launch_account(u32 kernel, u32 launch);
  void drop_if_spent(const LaunchAccount& account);

  const size_t limit_;  // of live blocks
  BlockTable blocks_;
  std::deque<Origin> origins_;
  std::vector<u32> free_origins_;
  std::vector<KernelAccount> kernels_;
  std::vector<History> histories_;
  std::vector<SiteAccount> sites_;
  std::map<std::pair<u32, u32>, LaunchAccount> launches_;
  std::deque<LaunchAccount*> recent_launches_;
  u64 launch_count_ = 0;
  u64 time_ = 0, launch_ = 0;  // of the frame that is being applied
  bool exact_ = true, overfull_ = false;
};

}  // namespace hostcall
