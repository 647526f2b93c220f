// A call of the driver that has reached one of our hooks.
#pragma once

#include <hostcall/layout.h>

#include <array>
#include <cstddef>
#include <optional>
#include <tuple>
#include <utility>

#include "process/guard.h"

#define EXPORT extern "C" __attribute__((visibility("default")))

namespace hostcall {

// No argument of a hooked function is floating, so words carry them all, in every version of it.
using Words = std::array<u64, 12>;
using Function = u64 (*)(u64, u64, u64, u64, u64, u64, u64, u64, u64, u64, u64, u64);

// The arguments, and the driver's function that they were meant for.
struct Call {
  Words words = {};
  Function original = nullptr;
  bool per_thread = false;       // whether stream zero is the thread's own
  const char* name = nullptr;    // of the function, unless the call is hostcall's own
  bool may_be_runtimes = false;  // it was found by cuGetProcAddress, as CUDA's runtime finds all

  // How far it has come, in case the hook is cut short.
  bool is_in_driver = false;
  std::optional<int> status = {};

  int pass_on() {
    is_in_driver = true;
    status = int(std::apply(original, words));
    is_in_driver = false;
    return *status;
  }

  // The arguments with the types that a function of cuda.h gives them.
  template <class Result, class... Types>
  std::tuple<Types...> arguments(Result (*)(Types...)) const {
    return [&]<std::size_t... at>(std::index_sequence<at...>) {
      return std::tuple<Types...>{(Types)words[at]...};
    }(std::index_sequence_for<Types...>{});
  }
};

using Hook = int (*)(Call&);

// What cuGetProcAddress is to give the program for the driver's function of that exported name. A
// name with no suffix stands for any version that its hook can take.
void* wrapped(const char* name, void* original, bool per_thread);

// What to give it for a function that has no hook of its own.
void* with_status_hook(const char* name, void* original, bool may_be_runtimes);

// Finds a function in the driver that the program has loaded, or in its C library. Never a hook.
[[gnu::cold, gnu::noinline]] void* original_named(const char* name);

// dlsym, as it was.
[[gnu::cold, gnu::noinline]] void* find_symbol(void* library, const char* name);

// Looks in the program and its global libraries. Returns whether it is there.
template <class Pointer>
bool find_function(Pointer& function, const char* name) {
  return (function = reinterpret_cast<Pointer>(find_symbol(nullptr, name)));
}

// Whether the library was preloaded into a process of `hostcall run` that no other tool watches.
bool intercepting();

}  // namespace hostcall
