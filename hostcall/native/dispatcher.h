// The dispatcher: a thread in the job that takes calls from the ports, checks them, and queues them
// for their functions. It takes no GIL and runs no function, so it can always refuse a late one.
// The thread of a function that has just answered does that work for a moment.
#pragma once

#include <thread>

#include "function.h"

namespace hostcall {

// Owns that thread, and the job's functions by their hashed names.
class Dispatcher final : Ports {
 public:
  // The segment must stay mapped until `stop`.
  Dispatcher(Calls& calls, Clock::duration patience);
  ~Dispatcher() { stop(); }

  // Replaces any function of that name.
  std::shared_ptr<Function> add(u64 name, u64 signature, bool batch);

  // Spans may lie in this memory.
  void share(u64 address, u64 bytes);

  // Whether every call so far has been answered.
  bool idle();

  std::map<u32, CallFailures::Entry> take_failures() { return failures_->take(); }
  void stop();

 private:
  void run();
  void look() override;
  void leave_to_caller(Clock::time_point until) override;
  bool receive_round(bool ends_at_first);
  bool receive_next_group();
  bool receive(u32 index, u32 ticket);
  void route(const WarpCall& request, std::span<const u64> words, u64 name, u64 signature);
  bool is_valid_span(u64 address, u64 count, u32 code) const;

  Calls& calls_;
  const Clock::duration patience_;
  const int process_;
  std::shared_ptr<CallFailures> failures_ = std::make_shared<CallFailures>();
  std::mutex mutex_;  // over the next four
  std::map<u64, std::shared_ptr<Function>> functions_;
  std::map<u64, u64> shared_;  // by its end, the start of each
  u32 seen_[call_ports]{};     // each port's last ticket
  u32 next_group_ = 0;         // its first port
  alignas(128) std::atomic<Clock::time_point> paused_until_{};
  std::atomic<bool> stopping_ = false;
  std::unique_ptr<std::thread> thread_;
};

}  // namespace hostcall
