// State that each of the program's threads has for itself.
#pragma once

#include <pthread.h>

#include <optional>
#include <utility>

namespace hostcall {

template <class State>
constinit inline thread_local State* state_of_thread = nullptr;

template <class State>
[[gnu::cold, gnu::noinline]] State& make_for_thread() {
  static const auto key = []() -> std::optional<pthread_key_t> {
    pthread_key_t made;
    auto destroy = [](void*) { delete std::exchange(state_of_thread<State>, nullptr); };
    if (pthread_key_create(&made, destroy)) return {};
    return made;
  }();
  State* own = state_of_thread<State> = new State;
  if (key) pthread_setspecific(*key, own);
  return *own;
}

// Made on first use. A thread_local object would take room on the stack of each thread, and be gone
// before other destructors of the thread have called the driver. This one is then made again.
template <class State>
State& per_thread() {
  State* own = state_of_thread<State>;
  return own ? *own : make_for_thread<State>();
}

}  // namespace hostcall
