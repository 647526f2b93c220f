// After some dumps, such as of a stack overflow, driver 580 crashes as the program exits, and
// not always in one way. The program should still end with its own status, and with its output
// written.
#include <dlfcn.h>
#include <signal.h>
#include <ucontext.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>

#include "dumps.h"

namespace hostcall {
namespace {

constexpr int crash_signals[] = {SIGSEGV, SIGBUS, SIGFPE, SIGILL};

int exit_status;
struct sigaction programs_actions[NSIG];

void on_crash(int signal, siginfo_t* cause, void* given) {
  bool was_sent = cause->si_code <= 0;
  const auto& machine = static_cast<ucontext_t*>(given)->uc_mcontext;
#if defined(__x86_64__)
  void* instruction = reinterpret_cast<void*>(machine.gregs[REG_RIP]);
#else
  void* instruction = reinterpret_cast<void*>(machine.pc);
#endif
  if (Dl_info in;
      !was_sent && dladdr(instruction, &in) && std::strstr(in.dli_fname, "libcudadebugger")) {
    std::fflush(nullptr);
    _exit(exit_status);
  }
  sigaction(signal, &programs_actions[signal], nullptr);
  if (was_sent) raise(signal);  // otherwise the instruction fails again
}

void on_leaving(int status, void* close) {
  exit_status = status;
  struct sigaction ours = {};
  ours.sa_sigaction = on_crash;
  ours.sa_flags = SA_SIGINFO;
  for (int signal : crash_signals) sigaction(signal, &ours, &programs_actions[signal]);
  reinterpret_cast<void (*)()>(close)();
}

}  // namespace

// Only now, so that it runs before the exit handlers that the dump has added.
void guard_exit(void (*close)()) {
  [[maybe_unused]] static int once = on_exit(on_leaving, reinterpret_cast<void*>(close));
}

}  // namespace hostcall
