// The calls that the companion has this process make. remote_driver.py is the other side.
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <memory>
#include <string_view>
#include <utility>

#include "companion/companion.h"
#include "faults/dumps.h"
#include "hooks/loaded_libraries.h"

extern "C" __attribute__((visibility("hidden"))) char __ehdr_start[];  // where this library begins

namespace hostcall {
namespace {

struct Free {
  void operator()(char* buffer) const { std::free(buffer); }
};

// One of our exports or of the C library, or else of the driver.
Function function_named(const char* name) {
  if (std::string_view(name).starts_with("hostcall_")) {
    link_map ours{u64(__ehdr_start), nullptr, _DYNAMIC, nullptr, nullptr};
    return reinterpret_cast<Function>(defined_in(ours, name));
  }
#define OWN(function)                \
  if (!std::strcmp(name, #function)) \
  return reinterpret_cast<Function>(reinterpret_cast<void*>(function))
  OWN(write_without_signal);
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

// Sends `size` bytes, and then how many of those are the program's. The kernel reads them, so a bad
// address is no crash, and a sanitizer does not see what may lie past an image's end.
bool send_memory(const OwnDescriptor& socket, u64 address, u64 size) {
  constexpr u64 page = 4096;
  u64 count = 0;
  for (bool is_near_end = false; count < size;) {
    // The socket takes none of a piece that it cannot read whole.
    u64 piece = std::min(size - count, is_near_end ? page - (address + count) % page : size);
    long sent = syscall(SYS_sendto, socket.get(), address + count, piece, MSG_NOSIGNAL, 0L, 0L);
    if (sent > 0) count += sent;
    if (sent > 0 || errno == EINTR) continue;
    if (errno != EFAULT) return false;
    if (std::exchange(is_near_end, true)) break;
  }
  return send_all(socket, std::string(size - count, 0).data(), size - count) &&
         send_all(socket, &count, sizeof count);
}

}  // namespace

bool answer_call(const OwnDescriptor& socket, RemoteCall& call) noexcept try {
  if (!std::strcmp(call.name, "give_descriptor"))
    return send_descriptor(socket, OwnDescriptor(int(call.words[0])));
  if (!std::strcmp(call.name, "send_memory"))
    return send_memory(socket, call.words[0], call.words[1]);
  std::unique_ptr<char, Free> buffers[12];
  const Words sizes = call.words;
  for (int i = 0; i < 12; i++) {
    if (!((call.sent | call.results) >> i & 1)) continue;
    buffers[i].reset(static_cast<char*>(std::calloc(sizes[i] + 1, 1)));
    if (!buffers[i]) return false;
    if (call.sent >> i & 1 && !receive_all(socket, buffers[i].get(), sizes[i])) return false;
    call.words[i] = reinterpret_cast<u64>(buffers[i].get());
  }
  // What that keeps is for std::free.
  u64 result = std::strcmp(call.name, "keep_bytes") ? perform(call) : u64(buffers[0].release());
  bool is_open = send_all(socket, &result, sizeof result);
  for (int i = 0; i < 12; i++)
    if (call.results >> i & 1) is_open &= send_all(socket, buffers[i].get(), sizes[i]);
  return is_open;
} catch (const std::exception&) {
  return false;
}

}  // namespace hostcall
