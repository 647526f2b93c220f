// One host function: its queue of calls, and the taking and answering of them by its own thread.
// Each function has a thread, so that a slow one holds up no other.
#pragma once

#include <hostcall/call_layout.h>

#include <atomic>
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

// One argument of one call.
struct Value {
  u64 bits;   // or a span's address
  u64 count;  // of a span's elements
};

// The call of one warp, copied out of its port.
struct Request {
  CallPort* port;
  u32 ticket, site, lanes;
  bool posted;
  std::vector<Value> values;  // by lane, then by argument
};

// One call's result, and its CallStatus.
struct Answer {
  u64 bits;
  u64 status;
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

  void add(const Request& request, u64 lanes, Cause cause);
  std::map<u32, Entry> take();

 private:
  std::mutex mutex_;
  std::map<u32, Entry> entries_;
};

void answer(const Request& request, const Answer* answers);
void refuse(const Request& request, CallStatus status);

// The calls of one host function, from their arrival until they are answered or time out.
class Function : public std::enable_shared_from_this<Function> {
 public:
  Function(u64 signature, bool batch, std::shared_ptr<CallFailures> failures);

  const u64 signature;
  const u32 arguments;

  // For the dispatcher. While the function is overdue, its calls are refused.
  void enqueue(Request request);
  void expire(Clock::duration patience);
  bool idle();
  void stop();

  // For the function's thread. `take` waits for calls and gives their number, or 0 once stopped.
  size_t take(std::vector<Value>& values);
  bool begin_call();  // false if they have expired
  void finish(std::span<const Answer> answers, const std::string& cause);

  // Serves the calls with a C function until stopped.
  void serve_with(void* address);

 private:
  void time_out(const Request& request);

  const bool batch_;
  std::shared_ptr<CallFailures> failures_;
  std::mutex mutex_, answering_;
  std::condition_variable arrived_;
  std::deque<Request> queue_;
  std::vector<Request> taken_;
  std::atomic<bool> has_work_ = false;
  Clock::time_point progress_;  // patience counts from here
  bool busy_ = false;           // its thread has taken calls
  bool running_ = false;        // and has begun one, so it is not waiting for the GIL
  bool overdue_ = false;
  bool stopped_ = false;
};

}  // namespace hostcall
