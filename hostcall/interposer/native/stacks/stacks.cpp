#include "stacks/stacks.h"

#include <pthread.h>

#include <map>
#include <mutex>
#include <string_view>

#include "hooks/call.h"
#include "process/per_process.h"

namespace hostcall {
namespace {

// The calls of torch's `backward` that are under way, by thread.
struct Backwards {
  struct Caller {
    u64 key;
    Frames frames;
  };
  std::mutex mutex;
  std::multimap<pthread_t, Caller> callers;
};
Backwards& backwards() { return per_process<Backwards>(); }

bool is_autograd_thread() {
  thread_local bool is = [] {
    char name[16] = {};
    pthread_getname_np(pthread_self(), name, sizeof name);
    return std::string_view(name).starts_with("pt_autograd");
  }();
  return is;
}

// With two at once, nothing tells which one a kernel belongs to.
const Backwards::Caller* only_caller() {
  return backwards().callers.size() == 1 ? &backwards().callers.begin()->second : nullptr;
}

}  // namespace

Stack::Stack() : from_(From::python), key_(python_key()) {
  if (!key_ && is_autograd_thread()) {
    std::lock_guard lock(backwards().mutex);
    from_ = From::backward;
    if (auto* caller = only_caller()) key_ = caller->key;
  }
  if (!key_) {
    from_ = From::native;
    key_ = native_key();
  }
}

const Frames& Stack::frames() const { return frames_ ? *frames_ : frames_.emplace(named()); }

Frames Stack::named() const {
  if (from_ != From::backward)
    return from_ == From::python ? python_frames() : native_frames(most_frames);
  std::lock_guard lock(backwards().mutex);
  for (auto& [thread, caller] : backwards().callers)
    if (caller.key == key_) return caller.frames;
  return {};
}

// Called before and after torch's backward pass, whose own threads have no Python frames.
EXPORT void hostcall_backward(int begins) {
  guarded([&] {
    std::lock_guard lock(backwards().mutex);
    auto [first, end] = backwards().callers.equal_range(pthread_self());
    if (begins)
      backwards().callers.insert({pthread_self(), {python_key(), python_frames()}});
    else if (first != end)
      backwards().callers.erase(--end);
  });
}

}  // namespace hostcall
