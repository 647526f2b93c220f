// State that each of the program's threads has for itself.
#pragma once

#include <pthread.h>

#include <optional>
#include <utility>

namespace hostcall {

// Made on first use. A thread_local object would take room on the stack of each thread, and be gone
// before other destructors of the thread have called the driver. This one is then made again.
template <class State>
State& per_thread() {
  static constinit thread_local State* own = nullptr;
  if (own) [[likely]]
    return *own;
  static const auto key = []() -> std::optional<pthread_key_t> {
    pthread_key_t made;
    if (pthread_key_create(&made, [](void*) { delete std::exchange(own, nullptr); })) return {};
    return made;
  }();
  own = new State;
  if (key) pthread_setspecific(*key, own);
  return *own;
}

}  // namespace hostcall
