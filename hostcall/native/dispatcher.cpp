#include "dispatcher.h"

#include <hostcall/platform.h>
#include <pthread.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <utility>

namespace hostcall {

using namespace std::chrono_literals;

constexpr u32 group_ports = 64;  // whose tickets are compared at once

static void prefetch(const CallPort& port) {
  __builtin_prefetch(port.head, 0, 2);
  for (u32 unit = 0; unit <= 64; unit += 4) __builtin_prefetch(&port.arguments[unit], 0, 2);
}

Dispatcher::Dispatcher(Calls& calls, Clock::duration patience)
    : calls_(calls), patience_(patience), process_(getpid()) {
  thread_ = std::make_unique<std::thread>(&Dispatcher::run, this);
}

std::shared_ptr<Function> Dispatcher::add(u64 name, u64 signature, bool batch) {
  std::lock_guard lock(mutex_);
  auto& function = functions_[name];
  if (function) function->stop();
  function = std::make_shared<Function>(signature, batch, static_cast<Ports&>(*this), failures_);
  if (stopping_) function->stop();  // or its thread would outlive the ports
  return function;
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
  std::lock_guard lock(mutex_);
  for (auto& [name, function] : functions_) function->stop();
}

void Dispatcher::run() {
  pthread_setname_np(pthread_self(), "hostcall-calls");
  auto last_call = Clock::now() - 1h;
  auto last_heartbeat = Clock::now();
  while (!stopping_) {
    auto now = Clock::now();
    auto until = paused_until_.load(std::memory_order_relaxed);
    last_call = now >= until && receive_round(false) ? Clock::now() : std::max(last_call, until);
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

void Dispatcher::leave_to_caller(Clock::time_point until) {
  paused_until_.store(until, std::memory_order_relaxed);
}

// It ends at the first calls, which would otherwise wait for the rest of the round.
void Dispatcher::look() { receive_round(true); }

// Returns whether there were any calls.
bool Dispatcher::receive_round(bool ends_at_first) {
  std::unique_lock lock(mutex_, std::try_to_lock);
  bool any = false;
  for (u32 left = call_ports / group_ports; lock && left && !(any && ends_at_first); left--)
    any |= receive_next_group();
  return any;
}

bool Dispatcher::receive_next_group() {
  u32 start = std::exchange(next_group_, (next_group_ + group_ports) % call_ports);
  if (!std::memcmp(seen_ + start, calls_.tickets + start, group_ports * sizeof(u32))) return false;
  u32 changed[group_ports], count = 0;
  for (u32 i = start; i < start + group_ports; i++)
    if (__atomic_load_n(&calls_.tickets[i], __ATOMIC_RELAXED) != seen_[i]) changed[count++] = i;
  bool any = false;
  // The device has just written these, so each would otherwise be a cache miss in its turn.
  for (u32 at = 0, fetched = 0; at < count; at++) {
    while (fetched < std::min(at + 3, count)) prefetch(calls_.ports[changed[fetched++]]);
    u32 ticket = __atomic_load_n(&calls_.tickets[changed[at]], __ATOMIC_ACQUIRE);
    if (!receive(changed[at], ticket)) continue;
    seen_[changed[at]] = ticket;
    any = true;
  }
  return any;
}

// False while some of the call's units are still on their way.
bool Dispatcher::receive(u32 index, u32 ticket) {
  CallPort& port = calls_.ports[index];
  auto pair = [](const Unit& unit) { return u64(unit.words[1]) << 32 | unit.words[0]; };
  Unit first = load_unit(&port.head[0]), second = load_unit(&port.head[1]);
  if (first.tag != ticket || second.tag != ticket) return false;
  u64 signature = pair(second);
  u32 lanes = std::clamp(first.words[2] & 63, 1u, 32u);
  u32 each = words_of_call(signature);
  bool posted = first.words[2] >> 8;
  u64 all_words[32 * 2 * max_arguments];
  const Unit* next = port.arguments;
  for (u32 at = 0, argument = 1; at < each; at++, argument++) {
    bool is_span = code_at(signature, argument) & span_code;
    for (u32 lane = 0; lane < lanes; lane++) {
      Unit unit = load_unit(next++);
      if (unit.tag != ticket) return false;
      Block span{unit.words[0], unit.words[1], unit.words[2]};
      u64* words = &all_words[lane * each + at];
      words[0] = is_span ? span.address() : pair(unit);
      if (is_span) words[1] = span.size();
    }
    at += is_span;
  }
  route({&port, ticket, second.words[2], lanes, posted}, {all_words, lanes * each}, pair(first),
        signature);
  return true;
}

void Dispatcher::route(const WarpCall& request, std::span<const u64> words, u64 name,
                       u64 signature) {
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
  const u64* word = words.data();
  for (u32 lane = 0; span_bits(signature) && lane < request.lanes; lane++)
    for (u32 at = 1, count = count_arguments(signature); at <= count; at++) {
      u32 code = code_at(signature, at);
      if (code & span_code && !is_valid_span(word[0], word[1], code))
        return fail(CallStatus::mismatch,
                    "argument " + std::to_string(at) +
                        " is a span that is misaligned, or not within one job.shared array");
      word += code & span_code ? 2 : 1;
    }
  function.enqueue(request, words);
}

// It must be aligned, and lie within one shared array.
bool Dispatcher::is_valid_span(u64 address, u64 count, u32 code) const {
  if (!count) return true;
  u64 size = bytes_of(Type(code & ~span_code));
  auto array = shared_.upper_bound(address);
  return address % size == 0 && array != shared_.end() && array->second <= address &&
         count <= (array->first - address) / size;
}

}  // namespace hostcall
