#include "read_ahead.h"

#include <hostcall/cpu/cores.h>
#include <pthread.h>

#include <algorithm>
#include <chrono>
#include <system_error>

namespace hostcall {
namespace {

// A thread whose drain has other rings to serve, or waits for room, gives up its core.
constexpr std::chrono::milliseconds longest_spin{2};

std::atomic<int> vacant_threads = std::min(usable_cores(8) / 2, 4);

}  // namespace

std::span<CopiedBatch> ReadAhead::take(RingPlace place) {
  if (!batches_) return {};
  released_ = taken_;
  while (!ended_ && copied_ == taken_) std::this_thread::yield();
  auto ready = std::span(*batches_).subspan(taken_ % batches_->size());
  ready = ready.first(std::min<u64>({ready.size(), copied_ - taken_, batches_->size() / 2}));
  if (ready.empty() || ready[0].begin != place) {
    stop();
    return {};
  }
  size_t count = 1;
  while (count < ready.size() && ready[count].end.dropped == ready[0].end.dropped) count++;
  taken_ += count;
  return ready.first(count);
}

void ReadAhead::stop() {
  if (!batches_) return;
  stopping_ = true;
  thread_.join();
  batches_.reset();
}

void ReadAhead::start(RingPlace place) {
  if (batches_ || !ring_.reached(place.position + flood_units)) return;
  if (vacant_threads-- > 0) try {
      released_ = copied_ = taken_ = 0;
      stopping_ = ended_ = false;
      batches_ = std::make_unique<Batches>();
      thread_ = std::thread(&ReadAhead::run, this, place);
      return;
    } catch (const std::system_error&) {  // at the limit of threads
      batches_.reset();
    }
  vacant_threads++;
}

void ReadAhead::run(RingPlace place) {
  pthread_setname_np(pthread_self(), "hostcall-ahead");
  auto has_room = [this] {
    auto deadline = std::chrono::steady_clock::now() + longest_spin;
    while (!stopping_ && copied_ - released_ == batches_->size()) {
      if (std::chrono::steady_clock::now() > deadline) return false;
      std::this_thread::yield();
    }
    return !stopping_;
  };
  while (has_room() && ring_.reached(place.position + batch_words / unit_words)) {
    CopiedBatch& batch = (*batches_)[copied_ % batches_->size()];
    ring_.copy(batch, place, batch_words);
    if (batch.end == place || batch.garbage) break;
    place = batch.end;
    // Whichever of the two threads has time to spare works out the checksum.
    if (copied_ - released_ > 1)
      batch.checksum = frames_checksum(batch.words().subspan(batch_head_words));
    copied_++;
  }
  vacant_threads++;
  ended_ = true;
}

}  // namespace hostcall
