// The agent: a thread in the job that answers the device's ports. It never takes the GIL, so a
// kernel is answered whatever the job's Python threads are doing.
#pragma once

#include <condition_variable>
#include <mutex>
#include <thread>

#include "heap.h"

namespace hostcall {

// Owns that thread.
class Agent {
 public:
  // The segment must stay mapped until `stop`.
  Agent(Header& header, std::shared_ptr<HeapMemory> heap);
  ~Agent() { stop(); }
  void stop();

 private:
  // Kept apart, so that the child of a fork can drop it untouched.
  struct Shared {
    std::mutex mutex;
    std::condition_variable wake;
    bool stopping = false;
    std::thread thread;
  };

  void run();

  Header& header_;
  std::shared_ptr<HeapMemory> heap_;
  const int process_;
  std::unique_ptr<Shared> shared_ = std::make_unique<Shared>();
};

}  // namespace hostcall
