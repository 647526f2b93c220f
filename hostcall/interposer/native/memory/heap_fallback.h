// The memory behind the jobs' heaps. The companion has it grow. If that goes, kernels that are
// waiting for memory are answered from here, and new blocks come from CUDA's own heap.
#pragma once

#include "process/contexts.h"

namespace hostcall {

void take_over_heaps();
void forget_heap(u64 context_id);

bool has_heap(u64 context_id);
// For a module that the companion cannot connect, since it has gone or the process is exiting:
// CUDA's free must not be given a block of that heap. `trampolines` is the module's variable.
void connect_free(u64 context_id, CUdeviceptr trampolines);

}  // namespace hostcall
