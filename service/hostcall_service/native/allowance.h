// How much one user's jobs may write. Retention grants it, and the polling threads spend it.
#pragma once

#include <hostcall/layout.h>
#include <sys/eventfd.h>

#include <atomic>

namespace hostcall {

class Allowance {
 public:
  // Writes to the eventfd `wake` when a new grant is due.
  Allowance(int wake, u64 chunk_bytes, u64 note_bytes)
      : chunk_bytes(chunk_bytes), note_bytes(note_bytes), wake_(wake) {}

  const u64 chunk_bytes;
  const u64 note_bytes;  // the most in one job's log of notes, or of failures

  u64 written() const { return written_; }

  // Print frames may take `written` up to `ceiling`, heap frames half of `reserve` further, and
  // the others all of it. `hopeless` says that waiting will bring no more.
  void grant(long ceiling, long reserve, u64 alarm, bool hopeless) {
    ceiling_ = ceiling, reserve_ = reserve, hopeless_ = hopeless, alarm_ = alarm;
  }

  bool admits(RingId ring) const {
    long reserve = ring == print_ring ? 0 : ring == heap_ring ? reserve_ / 2 : reserve_.load();
    return long(written_) < ceiling_ + reserve;
  }
  bool hopeless() const { return hopeless_; }

  void spend(u64 bytes) {
    if ((written_ += bytes) >= alarm_) ask();
  }

  // The file system had no room. With a quota, nothing else would show that.
  void note_refusal() { refused_ = true; }
  bool take_refusal() { return refused_.exchange(false); }

  // Once for each grant.
  void ask() {
    if (alarm_.exchange(silent) != silent) eventfd_write(wake_, 1);
  }

 private:
  static constexpr u64 silent = ~0ull;

  const int wake_;
  std::atomic<u64> written_ = 0, alarm_ = 0;
  std::atomic<long> ceiling_ = 0, reserve_ = 0;
  std::atomic<bool> hopeless_ = false, refused_ = false;
};

}  // namespace hostcall
