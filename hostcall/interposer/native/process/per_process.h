// The interposer's state. None of it is a global object: another library's constructor can call the
// driver before ours have run, and its destructor after ours would have.
#pragma once

#include <pthread.h>

#include <atomic>
#include <mutex>

namespace hostcall {

template <class State>
constinit inline std::atomic<State*> state_of_process = nullptr;

template <class State>
[[gnu::cold, gnu::noinline]] State& make_for_process() {
  static constinit std::atomic<bool> has_fork_hook = false;
  if (!has_fork_hook.exchange(true))
    pthread_atfork(nullptr, nullptr, [] { state_of_process<State> = nullptr; });
  State *fresh = new State, *found = nullptr;
  if (state_of_process<State>.compare_exchange_strong(found, fresh)) return *fresh;
  delete fresh;
  return *found;
}

// Made on first use, and never destroyed. The child of a fork gets a new one, since it cannot use
// its parent's contexts, and its locks may be held by threads that it does not have.
template <class State>
State& per_process() {
  State* found = state_of_process<State>.load(std::memory_order_acquire);
  return found ? *found : make_for_process<State>();
}

// Such state, with a mutex of its own, which this holds. Each use needs a type of its own.
template <class State>
class Locked : public std::unique_lock<std::mutex> {
 public:
  Locked() : Locked(per_process<std::pair<std::mutex, State>>()) {}
  State* operator->() const { return &state_; }
  State& operator*() const { return state_; }

 private:
  explicit Locked(auto& both) : unique_lock(both.first), state_(both.second) {}

  State& state_;
};

}  // namespace hostcall
