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

// These are for the companion, which names a range by its address.
void adopt_range(u64 context_id, u64 address, const char* properties, size_t properties_bytes,
                 const char* access, size_t access_bytes, size_t accessors);
u64 extend_range(u64 context_id, u64 address, u64 bytes);  // returns whether it has that many
// `choice` is the word on the device that tells malloc its heap.
void plan_heap_fallback(u64 context_id, Header* job, u64 blocks, u64 bits, u32 groups, u64 choice,
                        CUstream stream);
void cancel_heap_fallback(u64 context_id);  // before the job's segment goes
// The rest is as FreeTrampoline in instrument/trampolines.py.
void plan_free_trampoline(u64 context_id, const char* code, size_t size, u64 offset, u64 table,
                          u64 low, u64 high);

}  // namespace hostcall
