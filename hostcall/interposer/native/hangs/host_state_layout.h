// What the companion needs of a process to explain a hang, in memory that outlasts the process.
// companion/stalls/host_state.py reads it.
#pragma once

#include <hostcall/layout.h>

#include <atomic>

#include "stacks/python_layout.h"

namespace hostcall {

constexpr u32 kept_collectives = 1024;
constexpr char collective_kernels[] = "nccl";  // how their names begin

struct HostState {
  static constexpr u32 no_text = 1u << 31;  // as a position, once `text` is full

  PythonLayout python;
  u64 python_runtime;  // its address, or zero if the process has no Python that can be read

  std::atomic<u64> collectives;  // that it has begun
  u64 gloo_begun, gloo_finished;
  u64 gloo_failed_at;  // Unix nanoseconds, as is the next
  u64 python_ended_at;
  u64 is_aborted_by_thread;  // another one than the main thread has called `abort`
  std::atomic<u64> text_end;

  u32 kernels[kept_collectives], stacks[kept_collectives];  // rings of positions in `text`
  char exception[20 << 10];                                 // as JSON, if one has ended Python
  char text[1 << 20];
};

}  // namespace hostcall
