// One host function: its queue of calls, and the taking and answering of them by its own thread.
// Each function has a thread, so that a slow one holds up no other.
#pragma once

#include <hostcall/call_layout.h>

#include <atomic>
#include <bit>
#include <chrono>
#include <condition_variable>
#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <span>
#include <string>
#include <variant>
#include <vector>

namespace hostcall {

using Clock = std::chrono::steady_clock;

// How long a thread spins for the next call after one has come.
constexpr auto spin_time = std::chrono::microseconds(300);

// How long a function's thread looks at the ports in the dispatcher's place, without yielding.
constexpr auto eager_time = std::chrono::microseconds(20);

// What a function's thread can ask of the dispatcher, so that a call need not pass through both.
class Ports {
 public:
  virtual void look() = 0;  // queues the next calls, unless another thread is doing so
  virtual void leave_to_caller(Clock::time_point until) = 0;

 protected:
  ~Ports() = default;
};

// The call of one warp, less its arguments.
struct WarpCall {
  CallPort* port;
  u32 ticket, site, lanes;
  bool posted;
};

// What a function's thread takes at once: one request, or for a batched function several.
struct Work {
  std::vector<WarpCall> requests;
  std::vector<u64> words;  // by call, then by argument; a span has its address and its count
  size_t calls = 0;
};

// A call whose types are not its function's.
struct Mismatch {
  u64 name;                // hashed
  u64 called, registered;  // signatures
};

// Why calls failed, by site, until the job next asks.
class CallFailures {
 public:
  using Cause = std::variant<std::string, Mismatch>;

  // The failures at one site.
  struct Entry {
    Cause cause;     // of the first failure
    u64 posted = 0;  // failed calls that no thread waited for; the device counts the others
  };

  void add(const WarpCall& request, u64 lanes, Cause cause);
  std::map<u32, Entry> take();

 private:
  std::mutex mutex_;
  std::map<u32, Entry> entries_;
};

void refuse(const WarpCall& request, CallStatus status);

inline u32 words_of_call(u64 signature) {
  return count_arguments(signature) + std::popcount(span_bits(signature));
}

// The calls of one host function, from their arrival until they are answered or time out.
class Function : public std::enable_shared_from_this<Function> {
 public:
  // `ports` must last until `stop`.
  Function(u64 signature, bool batch, Ports& ports, std::shared_ptr<CallFailures> failures);

  const u64 signature;

  // For the dispatcher. While the function is overdue, its calls are refused.
  void enqueue(const WarpCall& request, std::span<const u64> words);
  void expire(Clock::duration patience);
  bool idle();
  void stop();

  // For the function's thread. `take` waits for calls, and gives none once stopped. They last until
  // the next `take`.
  const Work& take();
  bool begin_call();  // false if they have expired
  void finish(std::span<const u64> results, std::span<const u8> raised, const std::string& cause);

  // Serves the calls with a C function until stopped.
  void serve_with(void* address);

 private:
  void time_out(const WarpCall& request);
  void spin_for_work();

  const bool batch_;
  Ports& ports_;
  std::shared_ptr<CallFailures> failures_;
  std::mutex mutex_;
  std::mutex in_segment_;  // held by its thread while that may use the ports, and taken first
  std::condition_variable arrived_;
  std::deque<Work> queue_;
  std::vector<Work> spare_;    // for their memory
  Work taken_;                 // only its thread changes it
  bool owes_answers_ = false;  // for that
  std::atomic<bool> has_work_ = false;
  Clock::time_point progress_;   // patience counts from here
  bool has_progressed_ = false;  // since the last `expire`, so that a call need not read the clock
  bool busy_ = false;            // its thread has taken calls
  bool running_ = false;         // and has begun one, so it is not waiting for the GIL
  bool overdue_ = false;
  bool stopped_ = false;
};

}  // namespace hostcall
