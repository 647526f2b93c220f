#include "function.h"

#include <hostcall/platform.h>

#include <bit>
#include <thread>
#include <utility>

namespace hostcall {
namespace {

// Well under what the ports hold, so that the device, the dispatcher and the function work at once,
// and little enough to stay in a core's cache.
constexpr size_t batch_calls = 4096;

// Locks without sleeping, which would cost more than a call. Nobody holds the mutex for long.
std::unique_lock<std::mutex> spin_lock(std::mutex& mutex) {
  while (!mutex.try_lock()) std::this_thread::yield();
  return {mutex, std::adopt_lock};
}

// float32 and float64, in TYPES of hostcall/calls/signature.py.
bool is_real(u32 code) { return code == 10 || code == 11; }

// On x86-64 and AArch64, integers and reals each fill their own registers in order, integers go on
// in 8-byte stack slots, and a function ignores what it does not declare. So one shape of call fits
// every signature.
//
// This is by hand because libffi costs too much. For a function of an int and a double, on 2 Xeon
// cores, ffi_call took 64 ns and this 8 ns. That would hold one C function to 16 million calls a
// second, under the 35 million of a batched Python function.
template <class Result, size_t... i, size_t... j>
Result invoke(void* address, const u64* integers, const double* reals, std::index_sequence<i...>,
              std::index_sequence<j...>) {
  using Shape = Result (*)(decltype(void(i), u64())..., decltype(void(j), double())...);
  return reinterpret_cast<Shape>(address)(integers[i]..., reals[j]...);
}

u64 call_c(void* address, u64 signature, std::span<const Value> values) {
  u64 integers[2 * max_arguments]{};
  double reals[max_arguments]{};
  u64* next_integer = integers;
  double* next_real = reals;
  for (u32 i = 0; i < values.size(); i++) {
    u32 code = code_at(signature, i + 1);
    if (is_real(code))
      *next_real++ = std::bit_cast<double>(values[i].bits);
    else
      *next_integer++ = values[i].bits;
    if (code & span_code) *next_integer++ = values[i].count;
  }
  std::make_index_sequence<2 * max_arguments> all_integers;
  std::make_index_sequence<max_arguments> all_reals;
  if (!is_real(code_at(signature, 0)))
    return invoke<u64>(address, integers, reals, all_integers, all_reals);
  return std::bit_cast<u64>(invoke<double>(address, integers, reals, all_integers, all_reals));
}

}  // namespace

void CallFailures::add(const Request& request, u64 lanes, Cause cause) {
  std::lock_guard lock(mutex_);
  Entry& entry = entries_.try_emplace(request.site, Entry{std::move(cause)}).first->second;
  if (request.posted) entry.posted += lanes;
}

std::map<u32, CallFailures::Entry> CallFailures::take() {
  std::lock_guard lock(mutex_);
  return std::exchange(entries_, {});
}

// The first goes last: the warp watches it, and then reads the others.
void answer(const Request& request, const Answer* answers) {
  for (u32 i = request.lanes; i--;)
    store_unit(&request.port->answers[i], answers[i].bits, answers[i].bits >> 32, answers[i].status,
               request.ticket);
}

void refuse(const Request& request, CallStatus status) {
  answer(request, std::vector<Answer>(request.lanes, {0, u64(status)}).data());
}

Function::Function(u64 signature, bool batch, std::shared_ptr<CallFailures> failures)
    : signature(signature),
      arguments(count_arguments(signature)),
      batch_(batch),
      failures_(std::move(failures)) {}

void Function::time_out(const Request& request) {
  failures_->add(request, request.lanes,
                 stopped_   ? "the function was withdrawn"
                 : running_ ? "the function is still running"
                            : "another thread of the job holds the GIL");
  refuse(request, CallStatus::timeout);
}

void Function::enqueue(Request request) {
  auto lock = spin_lock(mutex_);
  if (overdue_ || stopped_) return time_out(request);
  if (!busy_ && queue_.empty()) progress_ = Clock::now();
  queue_.push_back(std::move(request));
  has_work_ = true;
  arrived_.notify_one();
}

void Function::expire(Clock::duration patience) {
  std::lock_guard lock(mutex_);
  if ((taken_.empty() && queue_.empty()) || Clock::now() - progress_ < patience) return;
  for (const Request& request : std::exchange(taken_, {})) time_out(request);
  for (const Request& request : std::exchange(queue_, {})) time_out(request);
  overdue_ = true;
}

bool Function::idle() {
  std::lock_guard lock(mutex_);
  return taken_.empty() && queue_.empty();
}

void Function::stop() {
  {
    std::lock_guard lock(mutex_);
    stopped_ = has_work_ = true;
    arrived_.notify_one();
  }
  expire({});
  std::lock_guard answering(answering_);  // after this, nothing writes to the segment
}

size_t Function::take(std::vector<Value>& values) {
  auto lock = spin_lock(mutex_);
  busy_ = running_ = overdue_ = false;
  has_work_ = stopped_ || !queue_.empty();
  lock.unlock();
  for (auto start = Clock::now(); !has_work_ && Clock::now() - start < spin_time;)
    std::this_thread::yield();
  lock = spin_lock(mutex_);
  arrived_.wait(lock, [&] { return stopped_ || !queue_.empty(); });
  values.clear();
  size_t calls = 0;
  while (!stopped_ && !queue_.empty() && calls < (batch_ ? batch_calls : 1)) {
    Request& request = taken_.emplace_back(std::move(queue_.front()));
    queue_.pop_front();
    values.insert(values.end(), request.values.begin(), request.values.end());
    calls += request.lanes;
  }
  busy_ = true;
  progress_ = Clock::now();
  return calls;
}

bool Function::begin_call() {
  auto lock = spin_lock(mutex_);
  running_ = true;
  progress_ = Clock::now();
  return !taken_.empty();
}

void Function::finish(std::span<const Answer> answers, const std::string& cause) {
  std::lock_guard answering(answering_);
  std::vector<Request> done;
  {
    auto lock = spin_lock(mutex_);
    auto rest = answers;
    for (const Request& request : taken_) {
      if (rest.size() < request.lanes) throw std::length_error("too few answers");
      u64 failed = 0;
      for (const Answer& one : rest.first(request.lanes)) failed += one.status != 0;
      if (failed) failures_->add(request, failed, cause);
      rest = rest.subspan(request.lanes);
    }
    done.swap(taken_);
    progress_ = Clock::now();
  }
  // Without the lock, so that the dispatcher can queue the calls that these answers make room for.
  for (size_t at = 0; at < done.size(); at++) {
    const Request& request = done[at];
    const Request& later = done[std::min(at + 2, done.size() - 1)];
    for (u32 i = 0; i < later.lanes; i += 4) __builtin_prefetch(&later.port->answers[i], 1);
    answer(request, answers.data());
    answers = answers.subspan(request.lanes);
  }
}

void Function::serve_with(void* address) {
  std::vector<Value> values;
  for (Answer answers[32]; size_t calls = take(values);) {
    for (size_t i = 0; i < calls && begin_call(); i++)
      answers[i] = {call_c(address, signature, std::span(values).subspan(i * arguments, arguments)),
                    0};
    finish({answers, calls}, {});
  }
}

}  // namespace hostcall
