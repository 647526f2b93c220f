// The driver makes its dumps with libcudadebugger. After some, such as of a stack overflow, a
// thread of driver 580 goes on using that library while the program exits, and crashes if its
// static objects have been destroyed. So under --exact their destructors are never registered.
#include <dlfcn.h>
#include <pthread.h>

#include <atomic>
#include <cstring>

#include "faults/dumps.h"
#include "hooks/call.h"
#include "hooks/loaded_libraries.h"

namespace hostcall {
namespace {

constinit std::atomic<bool> keeps_debugger = false;

// Not by dladdr, which searches all of a library's symbols.
bool is_in_debugger(void* address) {
  auto is_it = [](dl_phdr_info* library, size_t, void* address) -> int {
    return std::strstr(library->dlpi_name, "libcudadebugger") && holds(*library, address);
  };
  return dl_iterate_phdr(is_it, address);
}

}  // namespace

// A forked child cannot use the driver, and may have inherited the loader's lock.
void keep_debugger_at_exit() {
  if (!keeps_debugger.exchange(true))
    pthread_atfork(nullptr, nullptr, [] { keeps_debugger = false; });
}

// Sanitizers call it before any constructor has run. `owner` is an address in the caller's library.
EXPORT int __cxa_atexit(void (*destroy)(void*), void* object, void* owner) noexcept {
  static std::atomic<void*> next;
  if (keeps_debugger && is_in_debugger(owner)) return 0;
  if (!next) next = find_symbol(RTLD_NEXT, "__cxa_atexit");
  return reinterpret_cast<decltype(&__cxa_atexit)>(next.load())(destroy, object, owner);
}

}  // namespace hostcall
