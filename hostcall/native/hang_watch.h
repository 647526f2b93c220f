// A thread that ends the process if a kernel has failed for good and the driver never says so.
// It needs no GIL, which the program may be holding while it waits in the driver.
#pragma once

#include <hostcall/layout.h>

#include <atomic>
#include <functional>
#include <memory>
#include <string>

namespace hostcall {

// Owns that thread.
class HangWatch {
 public:
  // What the thread does once a kernel has failed.
  struct Plan {
    double seconds;                      // that the driver is given
    int process;                         // the program's
    std::function<void()> await_device;  // returns when the driver knows of the failure
    std::function<void()> explain;       // may wait for the GIL
    std::string explain_command;         // for a shell, if `explain` does not return
  };

  // It watches until the job's state changes, or until this object goes.
  HangWatch(int segment, u32 shift, Plan plan);
  ~HangWatch() { *stopped_ = true; }
  HangWatch(const HangWatch&) = delete;

 private:
  std::shared_ptr<std::atomic<bool>> stopped_ = std::make_shared<std::atomic<bool>>();
};

// Waits for all work in a CUDA context. It is in cuda/driver.cpp.
std::function<void()> cuda_wait(u64 context);

}  // namespace hostcall
