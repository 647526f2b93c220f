// The polling threads. A GPU cannot wake another process, so they spin while frames arrive and
// sleep briefly when none do.
#pragma once

#include <condition_variable>
#include <list>
#include <thread>

#include "drain.h"

namespace hostcall {

// Shares the segments out among its threads.
class Poller {
 public:
  // Writes to the eventfd `wake` when something has been stored, once for each call of `arm`.
  Poller(u32 threads, int wake);

  void add(std::shared_ptr<Segment> segment);
  void remove(const std::shared_ptr<Segment>& segment);
  void arm() { armed_ = true; }
  void stop();

  // Whether every thread that has segments has finished a round of them since the last call.
  bool working();

 private:
  // One polling thread, and the segments that it drains.
  struct Thread {
    std::vector<std::shared_ptr<Segment>> segments;
    std::atomic<bool> changed = true, went_round = true;
    std::jthread thread;
  };

  void run(Thread& self, std::stop_token stop);

  const int wake_;
  std::atomic<bool> armed_ = false;
  std::atomic<size_t> count_ = 0;  // of segments
  std::mutex mutex_;
  std::condition_variable_any change_;
  std::list<Thread> threads_;  // last, so that they end before what they use
};

}  // namespace hostcall
