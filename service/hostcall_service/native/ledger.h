// The heap's books: a pure function of the heap ring's frames. Memory follows the live blocks.
#pragma once

#include <deque>

#include "block_table.h"
#include "frames.h"

namespace hostcall {

constexpr size_t max_live_blocks = 32'000'000;

// Frees are charged to the kernel that allocated.
struct Account {
  u64 mallocs = 0, frees = 0, live_bytes = 0, peak_bytes = 0;
};

// A thread's call of malloc.
struct Caller {
  u32 site, launch;
  u64 time;
  Index block, thread;
};

struct Leak {
  u32 site = 0;
  u64 blocks = 0, bytes = 0;
  Caller oldest{};
};

struct FoundBlock {
  u64 address, size;
  Caller caller;
};

class Ledger {
 public:
  // `kernels` gives each site's account. Account 0 takes the sites that it leaves out.
  void apply(StoredFrame& frame, const std::vector<u32>& kernels);

  const std::vector<Account>& accounts() const { return accounts_; }

  // The live blocks allocated at or after this ring position and this time, by site.
  std::vector<Leak> leaks(u64 position, u64 time) const;

  std::optional<FoundBlock> block_holding(u64 address) const;

  // False once a block was past the limit, or was freed by code that keeps no books.
  bool exact() const { return exact_; }

 private:
  // What the blocks of one frame have in common. `head.lanes` are those that still live.
  struct Origin {
    FrameHead head;
    u32 account;
    u64 position, bytes;

    Caller caller(u32 lane) const {
      return {head.site(), head.launch, head.time(), block_of(head), thread_of(head, lane)};
    }
  };

  void add(const StoredFrame& frame, std::span<const Block> blocks, u32 account);
  void forget(const LiveBlock& block);

  BlockTable blocks_;
  std::deque<Origin> origins_;
  std::vector<u32> free_origins_;
  std::vector<Account> accounts_;
  bool exact_ = true;
};

}  // namespace hostcall
