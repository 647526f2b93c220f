// The stand-in's own threads.
#pragma once

#include <pthread.h>
#include <signal.h>

#include <system_error>
#include <thread>

#include "call.h"

namespace hostcall {

// It gets none of the program's signals, and passes no hook. False at the limit of threads.
template <class Work>
bool start_thread(const char* name, Work work) {
  sigset_t all, before;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &before);
  bool started = true;
  try {
    std::thread([=] {
      pthread_setname_np(pthread_self(), name);
      inside_hostcall = true;
      work();
    }).detach();
  } catch (const std::system_error&) {
    started = false;
  }
  pthread_sigmask(SIG_SETMASK, &before, nullptr);
  return started;
}

}  // namespace hostcall
