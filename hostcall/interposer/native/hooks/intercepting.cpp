// Whether the interposer watches this process.
#include <dlfcn.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <string_view>

#include "companion/report.h"
#include "hooks/call.h"

namespace hostcall {
namespace {

bool is_under_cuda_gdb() {
  NoCancellation no_cancellation;
  char text[2048] = {}, path[32], name[32] = {};
  int tracer = 0;
  auto read_file = [](const char* from, char* into, size_t size) {
    if (FILE* file = std::fopen(from, "re")) {
      (void)!std::fread(into, 1, size - 1, file);
      std::fclose(file);
    }
  };
  read_file("/proc/self/status", text, sizeof text);
  if (const char* line = std::strstr(text, "TracerPid:"))
    std::sscanf(line, "TracerPid: %d", &tracer);
  std::snprintf(path, sizeof path, "/proc/%d/comm", tracer);
  if (tracer) read_file(path, name, sizeof name);
  return std::string_view(name).starts_with("cuda-gdb");
}

// Those change or replay kernels themselves, and know nothing of trampolines.
bool is_under_another_tool() {
  for (char** entry = environ; *entry; entry++)
    for (const char* start : {"CUDA_INJECTION64_PATH=", "NV_SANITIZER_INJECTION_",
                              "NV_COMPUTE_PROFILER_", "NSYS_PROFILING_SESSION_ID="})
      if (std::string_view(*entry).starts_with(start)) return true;
  return is_under_cuda_gdb();
}

}  // namespace

EXPORT int hostcall_intercepting() { return intercepting(); }

[[gnu::hot]] bool intercepting() {
  static const bool is = []() __attribute__((cold, noinline)) {
    if (!find_symbol(RTLD_DEFAULT, "hostcall_intercepting") || !std::getenv("HOSTCALL_RUN"))
      return false;
    const char* preloaded = std::getenv("LD_PRELOAD");
    if (!preloaded || !std::strstr(preloaded, "libhostcall_interposer")) return false;
    if (!is_under_another_tool()) return true;
    report(
        "Skipped",
        "precompiled kernels and launches of a process that a debugger, sanitizer or profiler has");
    return false;
  }();
  return is;
}

}  // namespace hostcall
