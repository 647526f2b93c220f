// Exporting the memory of the launches that may be behind a fault, so that another process can read
// it. CUDA gives the handles only until it has marked the context as failed.
//
// Any local user who has a handle can open it. So none is taken before a kernel has failed for
// good, and they leave this process only when the companion asks.
#pragma once

#include "process/process.h"

namespace hostcall {

// Whether its memory stays as a fault has left it. Hold the process's mutex.
bool may_read_memory(WatchedContext& context);

// The launches that may have computed a flag, if the stream's first unfinished one only checks
// that.
std::span<Unfinished> launches_behind_flag(Backlog& backlog);

// Once a kernel has failed for good. It may be repeated. Hold no lock of the process's.
void export_suspects_memory();

// The same while libcuda is asking about a fault, and so must not be entered again by this thread.
// Another does the work, and this one waits for a limited time.
void export_suspects_memory_from_within_driver();

}  // namespace hostcall
