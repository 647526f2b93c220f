// The kernel thread that a CPU thread is running.
#pragma once

#include "outcome.h"

struct uint3 {
  unsigned x, y, z;
};

namespace hostcall::cpu {

// Where that kernel thread is in its launch.
struct Thread {
  uint3 thread, block, block_size, grid_size;
  unsigned launch;
  unsigned kernel;  // its index in the module
  unsigned slot;    // for its warp marker
};
inline thread_local Thread self;

// A row of a module's table of kernels, made by Thunk in prelude.h.
struct Kernel {
  void (*run)(void** arguments);
  const unsigned* parameters;
};

// Ends the calling kernel thread, and soon the launch. The thread never arrives at a barrier.
[[noreturn]] void abandon(Outcome why);

// Called when a kernel thread returns.
void thread_returned();

// What `extern __shared__` arrays name.
void* dynamic_shared();

// Returns how many of the block's threads voted.
int barrier(bool vote) asm("__hostcall_barrier");

}  // namespace hostcall::cpu
