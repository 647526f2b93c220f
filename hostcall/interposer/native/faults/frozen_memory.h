// Exporting the memory of the launches that may be behind a fault, so that another process can run
// them again on copies. CUDA gives the handles only until it has marked the context as failed.
//
// Any local user who has a handle can open it. So none is taken before the GPU has stopped, or for
// a fault with only one suspect, and they leave this process only when the companion asks.
#pragma once

#include "process/process.h"

namespace hostcall {

// Whether its launches may be run again at all. Hold the process's mutex.
bool may_run_again(WatchedContext& context);

// Once a kernel has failed for good. It may be repeated. Hold no lock of the process's.
void export_suspects_memory();

// The same while libcuda is asking about a fault, and so must not be entered again by this thread.
// Another does the work, and this one waits for a limited time.
void export_suspects_memory_from_within_driver();

// Whether that has been done for the launch or the replay that has this as its last number.
bool is_exported(ContextKey context, u64 last_launch);

}  // namespace hostcall
