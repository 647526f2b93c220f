// How much one user's jobs may write. Retention grants it, and the polling threads spend it.
#pragma once

#include <hostcall/layout.h>
#include <sys/eventfd.h>

#include <atomic>

namespace hostcall {

// A cause of lost records, besides those that have an errno.
constexpr int over_store_bytes = -3;

// The bytes that one user's rings may store before the next round of eviction.
class WriteQuota {
 public:
  // Writes to the eventfd `wake` when a new grant is due.
  WriteQuota(int wake, u64 chunk_bytes, u64 note_bytes)
      : chunk_bytes(chunk_bytes), note_bytes(note_bytes), wake_(wake) {}

  const u64 chunk_bytes;
  const u64 note_bytes;  // the most in one job's log of notes, or of failures

  u64 written() const { return written_; }

  // From the moment at which `written` was `measured`, print frames may take `room` more, heap
  // frames half of `reserve` beyond that, and the others all of it. A new grant is due after
  // `step`. `full` is zero, or else nothing more can be evicted and it says what is full.
  void grant(u64 measured, long room, long reserve, u64 step, int full) {
    for (u32 ring = 0; ring < ring_count; ring++) {
      long own = room + (ring == print_ring ? 0 : ring == heap_ring ? reserve / 2 : reserve);
      ceilings_[ring] = long(measured) + own;
      // What a ring writes after this grant may be evictable, so it must wait for the next.
      full_reason_[ring] = own <= 0 ? full : 0;
    }
    next_grant_at_ = measured + step;
  }

  bool admits(RingId ring) const { return long(written_) < ceilings_[ring]; }

  // Zero, or the reason why waiting will bring the ring no room.
  int full_reason(RingId ring) const { return full_reason_[ring]; }

  void spend(u64 bytes) {
    if ((written_ += bytes) >= next_grant_at_) request_grant();
  }

  // The file system had no room. With a disk quota, nothing else would show that.
  void set_disk_error(int error) { disk_error_ = error; }
  int take_disk_error() { return disk_error_.exchange(0); }

  // Wakes retention, at most once for each grant.
  void request_grant() {
    if (next_grant_at_.exchange(requested) != requested) eventfd_write(wake_, 1);
  }

 private:
  static constexpr u64 requested = ~0ull;

  const int wake_;
  std::atomic<u64> written_ = 0, next_grant_at_ = 0;
  std::atomic<long> ceilings_[ring_count] = {};
  std::atomic<int> full_reason_[ring_count] = {}, disk_error_ = 0;
};

}  // namespace hostcall
