// Standing in for a C++ function of a framework's. It is defined in the interposer too, so the
// loader binds its callers to that, which passes each call on. A version that has other arguments
// has another name for it, and never gets here.
#pragma once

#include <dlfcn.h>

#include <atomic>

#include "hooks/call.h"

namespace hostcall {

// The function that the caller would have been bound to without us.
template <class Function>
[[gnu::cold, gnu::noinline]] Function bound_for(std::atomic<Function>& found, const char* name,
                                                void* caller) {
  void* function = find_symbol(RTLD_NEXT, name);
  if (Dl_info in; !function && dladdr(caller, &in))
    if (void* library = dlopen(in.dli_fname, RTLD_LAZY | RTLD_NOLOAD))
      function = find_symbol(library, name);
  return found = reinterpret_cast<Function>(function);
}

}  // namespace hostcall

// Ends the `hook` that has the framework's `name`.
#define PASS_ON(hook, name, ...)            \
  static std::atomic<decltype(&hook)> next; \
  if (next || bound_for(next, name, __builtin_return_address(0))) next.load()(__VA_ARGS__)
