#include "agent.h"

#include <hostcall/platform.h>
#include <pthread.h>
#include <unistd.h>

#include <algorithm>
#include <condition_variable>

namespace hostcall {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;

Agent::Agent(Header& header, std::shared_ptr<HeapMemory> heap)
    : header_(header), heap_(std::move(heap)), process_(getpid()) {
  store(&header_.heap_reserved, heap_->backed_bytes());
  thread_ = std::make_unique<std::jthread>([this](std::stop_token stop) { run(stop); });
}

void Agent::stop() {
  if (process_ != getpid()) (void)thread_.release();  // the child of a fork has none to join
  thread_.reset();
}

void Agent::run(std::stop_token stop) {
  pthread_setname_np(pthread_self(), "hostcall-agent");
  Port& port = header_.heap_port;
  std::mutex mutex;
  std::unique_lock lock(mutex);
  std::condition_variable_any pause;  // which a stop cuts short
  for (auto last_call = Clock::now(); !stop.stop_requested();) {
    u32 ticket = __atomic_load_n(&port.request.tag, __ATOMIC_ACQUIRE);
    if (ticket != load(&port.answer) >> 32) {
      u32 backed = heap_->grow(port.request.words[0], port.request.words[1]);
      store(&header_.heap_reserved, heap_->backed_bytes());
      store(&port.answer, u64(ticket) << 32 | backed);
      last_call = Clock::now();
    }
    // A heap that has just grown will often grow again.
    auto time = std::clamp<Clock::duration>((Clock::now() - last_call) / 16, 20us, 2ms);
    pause.wait_for(lock, stop, time, [] { return false; });
  }
}

}  // namespace hostcall
