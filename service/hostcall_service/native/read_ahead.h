// While a ring is far ahead of its drain, a second thread copies batches out of it, and the drain's
// own only writes them. That has no effect but speed: the drain uses a batch only if it begins
// where the drain stands.
#pragma once

#include <array>
#include <atomic>
#include <memory>
#include <thread>

#include "log.h"

namespace hostcall {

// For one thread at a time. The ring must stay mapped until `stop`.
class ReadAhead {
 public:
  explicit ReadAhead(const RingReader& ring) : ring_(ring) {}
  ~ReadAhead() { stop(); }

  // Begins at that place, if there is much to copy and a core to spare.
  void start(RingPlace place);

  // The batch at that place, and a few that follow it with no loss between, since the page cache
  // takes one large write faster than several. They last until the next call. There are none if the
  // caller is to copy the batch.
  std::span<CopiedBatch> take(RingPlace place);

  // Call it before moving the ring's tail by any other way.
  void stop();

 private:
  using Batches = std::array<CopiedBatch, 8>;

  void run(RingPlace place);

  const RingReader& ring_;
  std::unique_ptr<Batches> batches_;  // while there is a thread to join
  std::thread thread_;
  u64 taken_ = 0;
  alignas(64) std::atomic<u64> released_ = 0;
  std::atomic<bool> stopping_ = false;
  alignas(64) std::atomic<u64> copied_ = 0;
  std::atomic<bool> ended_ = false;
};

}  // namespace hostcall
