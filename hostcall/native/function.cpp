#include "function.h"

#include <hostcall/platform.h>

#include <algorithm>
#include <bit>
#include <thread>
#include <utility>

namespace hostcall {
namespace {

// Well under what the ports hold, so that the device, the dispatcher and the function work at once,
// and little enough to stay in a core's cache.
constexpr size_t batch_calls = 4096;
constexpr size_t most_spare = 8;

// Locks without sleeping, which would cost more than a call. Nobody holds the mutex for long.
std::unique_lock<std::mutex> spin_lock(std::mutex& mutex) {
  while (!mutex.try_lock()) std::this_thread::yield();
  return {mutex, std::adopt_lock};
}

bool is_real(u32 code) { return Type(code) == Type::float32_ || Type(code) == Type::float64_; }

// On x86-64 and AArch64, integers and reals each fill their own registers in order, integers go on
// in 8-byte stack slots, and a function ignores what it does not declare. So one shape of call fits
// every signature.
//
// This is by hand because libffi costs too much. For a function of an int and a double, on 2 Xeon
// cores, ffi_call took 64 ns and this 8 ns. That would hold one C function to 16 million calls a
// second, far fewer than a batched Python function answers.
template <class Result, size_t... i, size_t... j>
Result invoke(void* address, const u64* integers, const double* reals, std::index_sequence<i...>,
              std::index_sequence<j...>) {
  using Shape = Result (*)(decltype(void(i), u64())..., decltype(void(j), double())...);
  return reinterpret_cast<Shape>(address)(integers[i]..., reals[j]...);
}

u64 call_c(void* address, u64 signature, const u64* words) {
  u64 integers[2 * max_arguments]{};
  double reals[max_arguments]{};
  u64* next_integer = integers;
  double* next_real = reals;
  for (u32 i = 0, count = count_arguments(signature); i < count; i++) {
    u32 code = code_at(signature, i + 1);
    if (is_real(code))
      *next_real++ = std::bit_cast<double>(*words++);
    else
      *next_integer++ = *words++;
    if (code & span_code) *next_integer++ = *words++;
  }
  std::make_index_sequence<2 * max_arguments> all_integers;
  std::make_index_sequence<max_arguments> all_reals;
  if (!is_real(code_at(signature, 0)))
    return invoke<u64>(address, integers, reals, all_integers, all_reals);
  return std::bit_cast<u64>(invoke<double>(address, integers, reals, all_integers, all_reals));
}

// The first goes last: the warp watches it, and then reads the others.
template <class OfLane>
void answer(const WarpCall& request, OfLane of_lane) {
  Unit* answers = request.port->answers;
  u32 ticket = request.ticket;
  for (u32 lane = request.lanes; lane--;) {
    auto [bits, status] = of_lane(lane);
    store_unit(&answers[lane], bits, bits >> 32, u32(status), ticket);
  }
}

}  // namespace

void CallFailures::add(const WarpCall& request, u64 lanes, Cause cause) {
  std::lock_guard lock(mutex_);
  Entry& entry = entries_.try_emplace(request.site, Entry{std::move(cause)}).first->second;
  if (request.posted) entry.posted += lanes;
}

std::map<u32, CallFailures::Entry> CallFailures::take() {
  std::lock_guard lock(mutex_);
  return std::exchange(entries_, {});
}

void refuse(const WarpCall& request, CallStatus status) {
  answer(request, [=](u32) { return std::pair(u64(0), status); });
}

Function::Function(u64 signature, bool batch, Ports& ports, std::shared_ptr<CallFailures> failures)
    : signature(signature), batch_(batch), ports_(ports), failures_(std::move(failures)) {}

void Function::time_out(const WarpCall& request) {
  failures_->add(request, request.lanes,
                 stopped_   ? "the function was withdrawn"
                 : running_ ? "the function is still running"
                            : "another thread of the job holds the GIL");
  refuse(request, CallStatus::timeout);
}

void Function::enqueue(const WarpCall& request, std::span<const u64> words) {
  auto lock = spin_lock(mutex_);
  if (overdue_ || stopped_) return time_out(request);
  if (!busy_ && queue_.empty()) has_progressed_ = true;
  if (queue_.empty() || !batch_ || queue_.back().calls >= batch_calls) {
    queue_.push_back(spare_.empty() ? Work() : std::move(spare_.back()));
    if (!spare_.empty()) spare_.pop_back();
    has_work_ = true;
    arrived_.notify_one();
  }
  Work& work = queue_.back();
  work.requests.push_back(request);
  work.words.insert(work.words.end(), words.begin(), words.end());
  work.calls += request.lanes;
}

void Function::expire(Clock::duration patience) {
  std::lock_guard lock(mutex_);
  auto now = Clock::now();
  if (std::exchange(has_progressed_, false)) progress_ = now;
  if ((!owes_answers_ && queue_.empty()) || now - progress_ < patience) return;
  if (std::exchange(owes_answers_, false))
    for (const WarpCall& request : taken_.requests) time_out(request);
  for (const Work& work : std::exchange(queue_, {}))
    for (const WarpCall& request : work.requests) time_out(request);
  overdue_ = true;
}

bool Function::idle() {
  std::lock_guard lock(mutex_);
  return !owes_answers_ && queue_.empty();
}

void Function::stop() {
  {
    std::lock_guard lock(mutex_);
    stopped_ = has_work_ = true;
    arrived_.notify_one();
  }
  expire({});
  std::lock_guard last_use(in_segment_);
}

// Batches come faster from two threads than from one.
void Function::spin_for_work() {
  std::lock_guard in_segment(in_segment_);
  if (has_work_) return;
  auto start = Clock::now();
  if (!batch_) ports_.leave_to_caller(start + eager_time);
  for (auto now = start; now - start < spin_time; now = Clock::now()) {
    if (batch_ || now - start > eager_time)
      std::this_thread::yield();
    else
      for (int looks = 0; looks < 8 && !has_work_; looks++) ports_.look();
    if (has_work_) return;
  }
}

const Work& Function::take() {
  auto lock = spin_lock(mutex_);
  busy_ = running_ = overdue_ = owes_answers_ = false;
  has_work_ = stopped_ || !queue_.empty();
  taken_.requests.clear();
  taken_.words.clear();
  taken_.calls = 0;
  if (spare_.size() < most_spare) spare_.push_back(std::exchange(taken_, {}));
  lock.unlock();
  spin_for_work();
  lock = spin_lock(mutex_);
  arrived_.wait(lock, [&] { return stopped_ || !queue_.empty(); });
  if (stopped_) return taken_;
  taken_ = std::move(queue_.front());
  queue_.pop_front();
  busy_ = owes_answers_ = true;
  has_progressed_ = true;
  return taken_;
}

bool Function::begin_call() {
  auto lock = spin_lock(mutex_);
  running_ = true;
  has_progressed_ = true;
  return owes_answers_;
}

void Function::finish(std::span<const u64> results, std::span<const u8> raised,
                      const std::string& cause) {
  if (std::min(results.size(), raised.size()) < taken_.calls)
    throw std::length_error("too few answers");
  const std::vector<WarpCall>& requests = taken_.requests;
  std::lock_guard in_segment(in_segment_);
  {
    auto lock = spin_lock(mutex_);
    if (!std::exchange(owes_answers_, false)) return;
    for (size_t at = 0, first = 0; !cause.empty() && at < requests.size();
         first += requests[at++].lanes)
      if (u64 failed = std::ranges::count(raised.subspan(first, requests[at].lanes), 1))
        failures_->add(requests[at], failed, cause);
    has_progressed_ = true;
  }
  // Without the lock, so that the dispatcher can queue the calls that these answers make room for.
  for (size_t at = 0, first = 0; at < requests.size(); first += requests[at++].lanes) {
    const WarpCall& later = requests[std::min(at + 2, requests.size() - 1)];
    for (u32 i = 0; i < later.lanes; i += 4) __builtin_prefetch(&later.port->answers[i], 1);
    answer(requests[at], [&](u32 lane) {
      return std::pair(results[first + lane],
                       raised[first + lane] ? CallStatus::raised : CallStatus::ok);
    });
  }
}

void Function::serve_with(void* address) {
  u32 each = words_of_call(signature);
  const u8 raised[32] = {};
  for (u64 results[32]; take().calls; finish(results, raised, {}))
    for (size_t i = 0; i < taken_.calls && begin_call(); i++)
      results[i] = call_c(address, signature, taken_.words.data() + i * each);
}

}  // namespace hostcall
