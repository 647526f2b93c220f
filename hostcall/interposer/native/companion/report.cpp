#include "companion/report.h"

#include <fcntl.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>

#include "process/descriptors.h"
#include "process/guard.h"

namespace hostcall {
namespace {

// Once `run` has ended, the path can lead to a file of another process.
int open_report() {
  const char* path = std::getenv("HOSTCALL_REPORT");
  char target[64] = {};
  if (!path || readlink(path, target, sizeof target - 1) < 0) return -1;
  return std::strstr(target, "hostcall-report") ? open(path, O_WRONLY | O_APPEND | O_CLOEXEC) : -1;
}

}  // namespace

bool report_event(const char* line) noexcept {
  NoCancellation no_cancellation;
  int file = open_report();
  if (file < 0) return false;
  write_without_signal(file, line, std::strlen(line));
  close(file);
  return true;
}

void report(const char* type, const char* why) noexcept {
  NoCancellation no_cancellation;
  char line[4200];
  std::snprintf(line, sizeof line, "{\"type\":\"%s\",\"why\":\"%.4096s\"}\n", type, why);
  if (!report_event(line) && std::strcmp(type, "AssertsRemoved")) {
    std::snprintf(line, sizeof line, "hostcall: not instrumented: %s\n", why);
    write_without_signal(STDERR_FILENO, line, std::strlen(line));
  }
}

}  // namespace hostcall
