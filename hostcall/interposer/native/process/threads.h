// The interposer's own threads.
#pragma once

#include <pthread.h>
#include <signal.h>

#include <thread>

#include "process/guard.h"

namespace hostcall {

inline thread_local bool is_own_thread = false;

// For as long as it lasts, the thread and those that it starts get none of the program's signals.
class NoSignals {
 public:
  NoSignals() {
    sigset_t all;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before_);
  }
  ~NoSignals() { pthread_sigmask(SIG_SETMASK, &before_, nullptr); }
  NoSignals(const NoSignals&) = delete;

 private:
  sigset_t before_;
};

// It gets none of the program's signals, and passes no hook. False at the limit of threads.
template <class Work>
bool start_thread(const char* name, Work work) try {
  NoSignals no_signals;
  std::thread([=] {
    pthread_setname_np(pthread_self(), name);
    is_own_thread = true;
    guarded(work);
  }).detach();
  return true;
} catch (const std::exception&) {
  return false;
}

}  // namespace hostcall
