// Which job of a process each live block belongs to. With it, one reading of a heap log
// finds what that job has freed of all the earlier ones.
#pragma once

#include "ledger.h"
#include "replay.h"

namespace hostcall {

// The blocks of one job that a later one has freed, or whose addresses it was given.
class LaterFrees {
 public:
  void add(const StoredFrame& frame, const Block& block) {
    if (frames_.empty() || frames_.back().position != frame.position)
      frames_.push_back({frame.position, frame.head.time(), frame.head.launch, 0});
    frames_.back().count++;
    blocks_.push_back(block);
  }

  void against(Ledger& ledger) const {
    std::span<const Block> rest = blocks_;
    for (const Frame& frame : frames_) {
      ledger.apply_later(frame.time, frame.launch, rest.first(frame.count));
      rest = rest.subspan(frame.count);
    }
  }

 private:
  // The later job's frame that freed `count` of the blocks.
  struct Frame {
    u64 position, time;
    u32 launch, count;
  };

  std::vector<Frame> frames_;
  std::vector<Block> blocks_;
};

// The live blocks of several jobs, by address. One thread at a time.
class Owners {
 public:
  size_t live_blocks() const { return blocks_.size(); }

  // `owner` is a number of the caller's, below LiveBlock's limit for an origin.
  void add(const Ledger& ledger, u32 owner) {
    ledger.blocks().for_each(
        [&](const LiveBlock& block) { blocks_.insert({block.address, 0, owner, 0}); });
  }

  // Takes out the blocks that the new frames name, and returns them by owner.
  std::map<u32, LaterFrees> read(Replay& replay) {
    std::map<u32, LaterFrees> found;
    replay.run([&](StoredFrame& frame) {
      blocks_.remove(frame.blocks(), [&](const Block& named, const LiveBlock& live) {
        found[live.origin].add(frame, named);
      });
    });
    return found;
  }

 private:
  BlockTable blocks_;  // with the owner in place of the origin
};

}  // namespace hostcall
