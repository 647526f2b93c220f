// Ending jobs: with their contexts, and with the process.
#pragma once

#include "process/process.h"

namespace hostcall {

enum class Ending { will_go, has_gone };  // of the context

// Hold no lock. `before` is called first, while the stream poller asks the driver nothing.
void end_jobs(Ending why, const std::function<bool(const WatchedContext&)>& chosen,
              const std::function<void()>& before = {});
void end_primary_job(CUdevice device);  // before a reset

// Call it after CUDA has started, so that they end before the exit hooks that it has registered.
void end_jobs_at_exit();

// For the stream poller, which ends the jobs of a process that exits from a signal handler.
void end_jobs_if_asked();

}  // namespace hostcall
