#include "agent.h"

#include <hostcall/platform.h>
#include <pthread.h>
#include <unistd.h>

#include <algorithm>

namespace hostcall {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;

Agent::Agent(Header& header, std::shared_ptr<HeapMemory> heap)
    : header_(header), heap_(std::move(heap)), process_(getpid()) {
  store(&header_.heap_reserved, heap_->backed_bytes());
  shared_->thread = std::thread(&Agent::run, this);
}

void Agent::stop() {
  // In the child of a fork there is no thread to join, and it may have held the lock.
  if (process_ != getpid()) (void)shared_.release();
  if (!shared_) return;
  {
    std::lock_guard lock(shared_->mutex);
    shared_->stopping = true;
  }
  shared_->wake.notify_one();
  shared_->thread.join();
  shared_.reset();
}

void Agent::run() {
  pthread_setname_np(pthread_self(), "hostcall-agent");
  Port& port = header_.heap_port;
  std::unique_lock lock(shared_->mutex);
  for (auto last_call = Clock::now(); !shared_->stopping;) {
    u32 ticket = __atomic_load_n(&port.request.tag, __ATOMIC_ACQUIRE);
    if (ticket != load(&port.answer) >> 32) {
      u32 backed = heap_->grow(port.request.words[0], port.request.words[1]);
      store(&header_.heap_reserved, heap_->backed_bytes());
      store(&port.answer, u64(ticket) << 32 | backed);
      last_call = Clock::now();
    }
    // A heap that has just grown will often grow again.
    shared_->wake.wait_for(lock,
                           std::clamp<Clock::duration>((Clock::now() - last_call) / 16, 20us, 2ms));
  }
}

}  // namespace hostcall
