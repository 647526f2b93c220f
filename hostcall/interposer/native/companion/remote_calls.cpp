#include "companion/remote_calls.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <string_view>
#include <vector>

#include "companion/output.h"
#include "faults/dumps.h"
#include "memory/heap_fallback.h"
#include "process/contexts.h"

namespace hostcall {
namespace {

void* keep_image(const char* image, size_t size) {
  void* copy = std::malloc(size + 1);
  return copy ? std::memcpy(copy, image, size + 1) : nullptr;
}

// One of ours or of the C library, or else of the driver.
Function function_named(const char* name) {
#define OWN(function)                \
  if (!std::strcmp(name, #function)) \
  return reinterpret_cast<Function>(reinterpret_cast<void*>(function))
  OWN(keep_image);
  OWN(write_without_signal);
  OWN(write_output);
  OWN(start_echo);
  OWN(set_echo_format);
  OWN(show_echo);
  OWN(read_echo_problems);
  OWN(count_unechoed);
  OWN(stop_echo);
  OWN(adopt_range);
  OWN(extend_range);
  OWN(plan_heap_fallback);
  OWN(dump_state);
  OWN(await_dump);
  OWN(request_dump);
  OWN(cancel_heap_fallback);
  OWN(plan_free_trampoline);
  // Looking for these would take the loader's lock, which a thread may hold as it waits for us.
  OWN(open);
  OWN(close);
  OWN(pread);
  OWN(mmap);
  OWN(munmap);
  OWN(madvise);
  OWN(strncpy);
  OWN(fflush);
  OWN(_exit);
#undef OWN
  return reinterpret_cast<Function>(original_named(name));
}

// Makes it in its context, and leaves the thread as it was.
u64 perform(const RemoteCall& call) {
  Function function = function_named(call.name);
  if (!function) return CUDA_ERROR_NOT_FOUND;
  if (!call.context) return std::apply(function, call.words);
  RelaxedCapture relaxed;
  InContext in(reinterpret_cast<CUcontext>(call.context));
  u64 result = std::apply(function, call.words);
  return std::string_view(call.name).ends_with("Synchronize") ? after_any_dump(result) : result;
}

}  // namespace

bool answer_call(const OwnDescriptor& socket, RemoteCall& call) noexcept try {
  std::vector<char> buffers[12];
  Words& words = call.words;
  for (int i = 0; i < 12; i++) {
    if (!((call.sent | call.results) >> i & 1)) continue;
    buffers[i].resize(words[i] + 1);
    if (call.sent >> i & 1 && !receive_all(socket, buffers[i].data(), words[i])) return false;
    words[i] = reinterpret_cast<u64>(buffers[i].data());
  }
  u64 result = perform(call);
  bool is_open = send_all(socket, &result, sizeof result);
  for (int i = 0; i < 12; i++)
    if (call.results >> i & 1)
      is_open &= send_all(socket, buffers[i].data(), buffers[i].size() - 1);
  return is_open;
} catch (const std::exception&) {
  return false;
}

void discard_image(const void* image) { std::free(const_cast<void*>(image)); }

}  // namespace hostcall
