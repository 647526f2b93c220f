// The lock for what each launch and each tensor passes. An atomic instruction there waits for all
// of the thread's stores to reach cold caches, and std::mutex has two of those where this has one.
#pragma once

#include <hostcall/layout.h>
#include <linux/futex.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>

namespace hostcall {

// It is let go of by a plain store, which can miss a thread that is just going to sleep. So a
// sleeper also wakes by itself.
class Mutex {
 public:
  void lock() {
    if (held_.exchange(true, std::memory_order_acquire)) [[unlikely]]
      lock_after_wait();
  }

  // Nothing of it is read after the store, so the next holder may destroy it.
  void unlock() {
    bool has_sleepers = sleepers_.load(std::memory_order_relaxed);
    held_.store(false, std::memory_order_release);
    if (has_sleepers) [[unlikely]]
      futex(&held_, FUTEX_WAKE_PRIVATE, nullptr);
  }

  bool is_held() const { return held_.load(std::memory_order_acquire); }
  // For one that is not held, and that is only taken under another lock.
  void lock_unopposed() { held_.store(true, std::memory_order_relaxed); }

  // Waits until it has been seen free. Most holders are done sooner than a sleep would be.
  [[gnu::cold, gnu::noinline]] void await() {
    for (int spins = 0; spins < most_spins && is_held(); spins++) relax();
    while (is_held()) {
      sleepers_++;
      futex(&held_, FUTEX_WAIT_PRIVATE, &longest_sleep);
      sleepers_--;
    }
  }

 private:
  static constexpr int most_spins = 256;  // some microseconds
  static constexpr timespec longest_sleep{0, 2'000'000};

  [[gnu::cold, gnu::noinline]] void lock_after_wait() {
    do await();
    while (held_.exchange(true, std::memory_order_acquire));
  }

  static void relax() {
#if defined(__x86_64__)
    asm volatile("pause");
#else
    asm volatile("isb");
#endif
  }

  // Sleeps while the word is one, or wakes one sleeper.
  [[gnu::cold, gnu::noinline]] static void futex(void* word, int operation, const timespec* limit) {
    int programs_error = errno;
    syscall(SYS_futex, word, operation, 1, limit);
    errno = programs_error;
  }

  std::atomic<u32> held_ = false, sleepers_ = 0;
};

}  // namespace hostcall
