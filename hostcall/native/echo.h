// The echo: a job reads its print ring beside the daemon, and makes the text itself. So the
// program has its output whatever becomes of the daemon and the store.
#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <deque>
#include <functional>
#include <map>
#include <mutex>

#include "reading/ring_reader.h"
#include "reading/site_formats.h"

namespace hostcall {

// Batches go from the ring to a queue, and from there to whoever shows them. Any thread may use it.
class Echo {
 public:
  // The segment must stay mapped until `stop`.
  Echo(Header& header, u32 shift, std::chrono::nanoseconds patience);

  SiteFormats formats;

  // Polls the ring until `stop`. It needs a thread of its own.
  void follow();
  void stop();
  // While no kernel runs, it may poll seldom. This waits for nothing unless it has begun to do so.
  void set_device_idle(bool is_idle);

  // Queues what kernels that have ended have written. Returns what `shown` will reach with that.
  u64 catch_up();
  u64 shown() const { return shown_; }

  // False once it has stopped, and nothing is left to show.
  bool await_batch();
  // Gives `write` the text of the next batch, if there is one. For one thread at a time.
  bool show_batch(const std::function<void(std::string_view)>& write);

  // Of each site whose text cannot be what was meant, as bits of Problem.
  std::map<u32, u32> problems();
  // Calls that were left out, since the reader of the output stood still with the queue full.
  u64 left_out() const { return left_out_; }

 private:
  using Clock = std::chrono::steady_clock;

  // These are for those who hold `mutex_`.
  bool copy_batch(bool keeps);
  bool copy_if_room();
  void copy_up_to(u64 limit);
  u64 end_of_frames_under_way() const;
  void move_tail();

  Header& header_;
  const RingReader ring_;
  const u32 frame_units_;
  const Clock::duration patience_;

  std::mutex mutex_;  // over what follows
  std::condition_variable has_batch_, is_ending_;
  bool has_stopped_ = false, has_met_garbage_ = false, has_swept_ = false;
  RingPlace place_{};
  u64 records_ = 0;    // before that place
  u64 caught_up_ = 0;  // the position that `catch_up` last came to
  CopiedBatch copied_;
  std::deque<std::vector<u32>> queue_;
  u64 queued_ = 0, queued_bytes_ = 0;
  u64 daemons_tail_ = 0;
  bool has_unstored_ = false;
  Clock::time_point daemon_moved_, reader_moved_;
  std::map<u32, u32> problems_;

  std::atomic<bool> is_device_idle_ = false, is_dozing_ = false;
  std::atomic<u64> shown_ = 0, left_out_ = 0;  // batches, and calls
  Text text_;
};

// Whether it is all printable ASCII, tabs and newlines, and so needs no escapes.
bool is_plain(std::string_view text);

}  // namespace hostcall
