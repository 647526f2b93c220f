// After some dumps, such as of a stack overflow, driver 580 crashes as the program exits. The
// program should still end with its own status, and with its output written.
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

int exit_status;
struct sigaction programs_action;

void on_crash(int, siginfo_t*, void* given) {
  const auto& machine = static_cast<ucontext_t*>(given)->uc_mcontext;
#if defined(__x86_64__)
  void* instruction = reinterpret_cast<void*>(machine.gregs[REG_RIP]);
#else
  void* instruction = reinterpret_cast<void*>(machine.pc);
#endif
  if (Dl_info in; dladdr(instruction, &in) && std::strstr(in.dli_fname, "libcudadebugger")) {
    std::fflush(nullptr);
    _exit(exit_status);
  }
  sigaction(SIGSEGV, &programs_action, nullptr);  // and the instruction fails again
}

void on_leaving(int status, void* close) {
  exit_status = status;
  struct sigaction ours = {};
  ours.sa_sigaction = on_crash;
  ours.sa_flags = SA_SIGINFO;
  sigaction(SIGSEGV, &ours, &programs_action);
  reinterpret_cast<void (*)()>(close)();
}

}  // namespace

// Only now, so that it runs before the exit handlers that the dump has added.
void guard_exit(void (*close)()) {
  [[maybe_unused]] static int once = on_exit(on_leaving, reinterpret_cast<void*>(close));
}

}  // namespace hostcall
