// The times of launches and blocks, in Unix nanoseconds. Their order tells which block a launch's
// pointer meant.
#pragma once

#include <hostcall/layout.h>
#include <time.h>

#include <atomic>
#include <cmath>

namespace hostcall {

inline u64 unix_now() {
  timespec time;
  clock_gettime(CLOCK_REALTIME, &time);
  return time.tv_sec * 1'000'000'000ull + time.tv_nsec;
}

// One thread's estimate of the time, from the processor's counter. Reading the system's clock waits
// for every load before it, so this does that only once in each span of about a millisecond. It
// estimates only while the counter keeps its pace from one span to the next.
class CounterClock {
 public:
  u64 now() {
    u64 ticks = counter() - ticks_;
    return ticks < reach_ ? time_ + (ticks * pace_ >> pace_bits) : read();
  }

 private:
  static constexpr u32 span = 1 << 21, pace_bits = 20, tolerance = 2000;  // one part in so many

  // Where it stands still, the system's clock is read each time.
  static u64 counter() {
#if defined(__x86_64__)
    return __builtin_ia32_rdtsc();
#else
    return 0;
#endif
  }

  [[gnu::noinline]] u64 read() {
    u64 time = unix_now(), ticks = counter();
    if (ticks - ticks_ < span) return time;
    double pace = double(time - time_) / double(ticks - ticks_) * (1 << pace_bits);
    reach_ = std::abs(pace - pace_) * tolerance < pace_ ? span : 0;
    pace_ = pace < 1 << 30 ? u32(pace) : 0;
    time_ = time, ticks_ = ticks;
    return time;
  }

  u64 time_ = 0, ticks_ = 0;  // at the last reading
  u32 pace_ = 0;              // nanoseconds for each tick, shifted by `pace_bits`
  u32 reach_ = 0;             // the span, or zero
};

inline constinit thread_local CounterClock clock_of_thread;
inline constinit std::atomic<u64> last_time_of_work = 0;

// For a launch, a kernel that is put in a graph, or a block. It is within a microsecond or two of
// the system's clock, and later than all such times so far, unless that clock has been set back.
inline u64 time_of_work() {
  constexpr u64 largest_error = 2'000'000;
  u64 time = clock_of_thread.now(), last = last_time_of_work.load(std::memory_order_relaxed);
  if (last - time < largest_error) time = last + 1;
  last_time_of_work.store(time, std::memory_order_relaxed);
  return time;
}

}  // namespace hostcall
