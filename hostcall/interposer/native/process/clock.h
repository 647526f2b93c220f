// The times of launches and blocks, in Unix nanoseconds. Their order tells which block a launch's
// pointer meant.
#pragma once

#include <hostcall/layout.h>
#include <time.h>

#include <algorithm>
#include <atomic>

namespace hostcall {

inline u64 unix_now(clockid_t clock = CLOCK_REALTIME) {
  timespec time;
  clock_gettime(clock, &time);
  return time.tv_sec * 1'000'000'000ull + time.tv_nsec;
}

inline constinit std::atomic<u64> last_time_of_work = 0;

// For a launch, or a kernel that is put in a graph. Hold the process's mutex.
inline u64 time_of_work() {
  u64 time = unix_now();
  last_time_of_work.store(time, std::memory_order_relaxed);
  return time;
}

// It takes a fraction of the time, and can be a few milliseconds early, but follows all work so
// far.
inline u64 rough_time() {
  return std::max(unix_now(CLOCK_REALTIME_COARSE),
                  last_time_of_work.load(std::memory_order_relaxed) + 1);
}

}  // namespace hostcall
