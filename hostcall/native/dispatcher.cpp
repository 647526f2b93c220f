#include "dispatcher.h"

#include <hostcall/platform.h>
#include <pthread.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>

namespace hostcall {

using namespace std::chrono_literals;

static void prefetch(const CallPort& port) {
  __builtin_prefetch(port.head);
  for (u32 unit = 0; unit < 64; unit += 4) __builtin_prefetch(&port.arguments[unit]);
}

Dispatcher::Dispatcher(Calls& calls, Clock::duration patience)
    : calls_(calls), patience_(patience), process_(getpid()) {
  thread_ = std::make_unique<std::thread>(&Dispatcher::run, this);
}

std::shared_ptr<Function> Dispatcher::add(u64 name, u64 signature, bool batch) {
  std::lock_guard lock(mutex_);
  auto& function = functions_[name];
  if (function) function->stop();
  return function = std::make_shared<Function>(signature, batch, failures_);
}

void Dispatcher::share(u64 address, u64 bytes) {
  std::lock_guard lock(mutex_);
  shared_[address + bytes] = address;
}

bool Dispatcher::idle() {
  std::lock_guard lock(mutex_);
  return !std::memcmp(seen_, calls_.tickets, sizeof seen_) &&
         std::ranges::all_of(functions_, [](auto& entry) { return entry.second->idle(); });
}

void Dispatcher::stop() {
  // The child of a fork has no thread to join, and must not touch what its parent's threads held.
  if (process_ != getpid() && thread_) {
    (void)thread_.release();
    new auto(std::move(functions_));  // so that they are never destroyed
  }
  if (!thread_) return;
  stopping_ = true;
  thread_->join();
  thread_.reset();
  for (auto& [name, function] : functions_) function->stop();
}

void Dispatcher::run() {
  pthread_setname_np(pthread_self(), "hostcall-calls");
  auto last_call = Clock::now() - 1h;
  auto last_heartbeat = Clock::now();
  while (!stopping_) {
    if (std::memcmp(seen_, calls_.tickets, sizeof seen_)) {
      std::lock_guard lock(mutex_);
      for (u32 start = 0; start < call_ports; start += 32) {
        if (!std::memcmp(seen_ + start, calls_.tickets + start, 32 * sizeof(u32))) continue;
        // The device has just written these, so each would otherwise be a cache miss in its turn.
        for (u32 i = start; i < start + 32; i++)
          if (__atomic_load_n(&calls_.tickets[i], __ATOMIC_RELAXED) != seen_[i])
            prefetch(calls_.ports[i]);
        for (u32 i = start; i < start + 32; i++) {
          u32 ticket = __atomic_load_n(&calls_.tickets[i], __ATOMIC_ACQUIRE);
          if (ticket == seen_[i] || !receive(i, ticket)) continue;
          seen_[i] = ticket;
          last_call = Clock::now();
        }
      }
    }
    auto now = Clock::now();
    if (now - last_heartbeat > 500us) {
      last_heartbeat = now;
      store(&calls_.heartbeat, calls_.heartbeat + 1);
      std::lock_guard lock(mutex_);
      for (auto& [name, function] : functions_) function->expire(patience_);
    }
    if (now - last_call < spin_time)
      std::this_thread::yield();
    else
      std::this_thread::sleep_for(now - last_call < 1s ? 50us : 1ms);
  }
}

// False while some of the call's units are still on their way.
bool Dispatcher::receive(u32 index, u32 ticket) {
  CallPort& port = calls_.ports[index];
  auto pair = [](const Unit& unit) { return u64(unit.words[1]) << 32 | unit.words[0]; };
  Unit first = load_unit(&port.head[0]), second = load_unit(&port.head[1]);
  if (first.tag != ticket || second.tag != ticket) return false;
  u64 signature = pair(second);
  u32 lanes = std::clamp(first.words[2] & 63, 1u, 32u);
  u32 count = count_arguments(signature);
  Request request{&port,
                  ticket,
                  second.words[2],
                  lanes,
                  bool(first.words[2] >> 8),
                  std::vector<Value>(lanes * count)};
  for (u32 i = 0; i < count; i++)
    for (u32 lane = 0; lane < lanes; lane++) {
      Unit unit = load_unit(&port.arguments[i * lanes + lane]);
      if (unit.tag != ticket) return false;
      Block block{unit.words[0], unit.words[1], unit.words[2]};
      bool is_span = code_at(signature, i + 1) & span_code;
      request.values[lane * count + i] =
          is_span ? Value{block.address(), block.size()} : Value{pair(unit), 0};
    }
  route(std::move(request), pair(first), signature);
  return true;
}

void Dispatcher::route(Request request, u64 name, u64 signature) {
  auto fail = [&](CallStatus status, CallFailures::Cause cause) {
    failures_->add(request, request.lanes, std::move(cause));
    refuse(request, status);
  };
  auto found = functions_.find(name);
  if (found == functions_.end())
    return fail(CallStatus::unknown, "no function of that name is registered");
  Function& function = *found->second;
  if (signature != function.signature)
    return fail(CallStatus::mismatch, Mismatch{name, signature, function.signature});
  for (size_t i = 0; has_spans(signature) && i < request.values.size(); i++)
    if (u32 at = i % function.arguments + 1;
        !is_valid_argument(request.values[i], code_at(signature, at)))
      return fail(CallStatus::mismatch,
                  "argument " + std::to_string(at) +
                      " is a span that is misaligned, or not within one job.shared array");
  function.enqueue(std::move(request));
}

// Any scalar is. A span must be aligned, and lie within one shared array.
bool Dispatcher::is_valid_argument(Value span, u32 code) const {
  if (!(code & span_code) || !span.count) return true;
  constexpr u8 sizes[16] = {1, 1, 1, 2, 4, 8, 1, 2, 4, 8, 4, 8, 1, 1, 1, 1};
  u64 size = sizes[code % 16];
  auto array = shared_.upper_bound(span.bits);
  return span.bits % size == 0 && array != shared_.end() && array->second <= span.bits &&
         span.count <= (array->first - span.bits) / size;
}

}  // namespace hostcall
