// The agent: a thread in the job that answers the device's ports. It never takes the GIL, so a
// kernel is answered whatever the job's Python threads are doing.
#pragma once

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
  void run(std::stop_token stop);

  Header& header_;
  std::shared_ptr<HeapMemory> heap_;
  const int process_;
  std::unique_ptr<std::jthread> thread_;
};

}  // namespace hostcall
