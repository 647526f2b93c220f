// Doing the interposer's work on a thread of the program, which must go on whatever happens.
#pragma once

#include <pthread.h>

#include <exception>
#include <utility>

namespace hostcall {

// Set while a thread is in a hook or works for hostcall, so that its calls go straight through.
inline constinit thread_local bool inside_hostcall = false;

// After an exception: says so once, and marks the records as incomplete.
[[gnu::cold]] void note_lost_work() noexcept;

// No exception leaves it. It does nothing in a thread that is inside already, such as in a signal
// handler, since that thread may hold our locks.
template <class Work>
void guarded(Work work) {
  if (std::exchange(inside_hostcall, true)) return;
  try {
    work();
  } catch (const std::exception&) {
    note_lost_work();
  }
  inside_hostcall = false;
}

// Our waits and writes are no points at which the program's thread could have been cancelled.
class NoCancellation {
 public:
  NoCancellation() { pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &before_); }
  ~NoCancellation() { pthread_setcancelstate(before_, nullptr); }
  NoCancellation(const NoCancellation&) = delete;

 private:
  int before_;
};

}  // namespace hostcall
