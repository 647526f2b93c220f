// Recording the driver's calls that fail, and what the program does next. That is all that is done
// here: hostcall/diagnosis/driver_errors.py decides which of them are errors.
#pragma once

#include <atomic>

#include "hooks/call.h"

namespace hostcall {

// Set from a failed call until the program has been seen to go on.
inline constinit std::atomic<bool> follows_failed_call = false;

// Whether a call that has returned this status needs `note_call`. Few do.
inline bool is_worth_noting(int status) {
  return status || follows_failed_call.load(std::memory_order_relaxed);
}

// For a call that has returned. A fault is none of its business.
[[gnu::cold]] void note_call(const Call& call);

// After a cuInit that has succeeded. A child that is forked from then on cannot use CUDA.
void note_start_of_cuda();

}  // namespace hostcall
