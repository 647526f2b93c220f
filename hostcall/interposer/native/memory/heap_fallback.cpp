#include "memory/heap_fallback.h"

#include <cstring>
#include <map>
#include <string>

#include "agent.h"
#include "process/per_process.h"

namespace hostcall {
namespace {

struct FreeTrampoline {  // as in instrument/trampolines.py
  std::string code;
  u64 offset, table, low, high;
};

struct ContextHeap {
  CUcontext context = nullptr;
  std::map<u64, std::shared_ptr<Range>> ranges;
  std::shared_ptr<HeapMemory> memory;  // once malloc uses it
  Header* job = nullptr;
  CUdeviceptr choice = 0;
  CUstream stream = nullptr;
  std::unique_ptr<Agent> agent;
  FreeTrampoline free_trampoline;
};

// By the context's id.
using Heaps = Locked<std::map<u64, ContextHeap>>;

}  // namespace

void take_over_heaps() {
  Heaps heaps;
  for (auto& [_, heap] : *heaps) {
    if (!heap.job) continue;
    RelaxedCapture relaxed;
    InContext in(heap.context);
    u32 backed = heap.job->heap_reserved / group_bytes;
    heap.memory->grow(backed, backed);
    heap.agent = std::make_unique<Agent>(*heap.job, heap.memory);
    // Modules that load from now on are not instrumented, and their free knows only CUDA's blocks.
    static constexpr u64 cudas_own = 0;
    DRIVER(cuMemcpyHtoDAsync)(heap.choice, &cudas_own, sizeof cudas_own, heap.stream);
  }
}

void forget_heap(u64 context_id) { Heaps()->erase(context_id); }

bool has_heap(u64 context_id) { return bool((*Heaps())[context_id].memory); }

void connect_free(u64 context_id, CUdeviceptr trampolines) {
  Heaps heaps;
  ContextHeap& heap = (*heaps)[context_id];
  if (!heap.memory || heap.free_trampoline.code.empty()) return;
  FreeTrampoline trampoline = heap.free_trampoline;
  CUstream stream = heap.stream;
  heaps.unlock();
  u32 low = trampolines + trampoline.table, high = (trampolines + trampoline.table) >> 32;
  std::memcpy(&trampoline.code[trampoline.low], &low, sizeof low);
  std::memcpy(&trampoline.code[trampoline.high], &high, sizeof high);
  RelaxedCapture relaxed;
  DRIVER(cuMemcpyHtoDAsync)(trampolines + trampoline.offset, trampoline.code.data(),
                            trampoline.code.size(), stream);
  DRIVER(cuStreamSynchronize)(stream);
}

// The rest are for the companion, which names a range by its address.

EXPORT void hostcall_adopt_range(u64 context_id, u64 address, const char* properties,
                                 size_t properties_bytes, const char* access, size_t access_bytes,
                                 size_t accessors) {
  CUcontext context = nullptr;
  DRIVER(cuCtxGetCurrent)(&context);
  auto range = adopt_from_cuda(u64(context), address, {properties, properties_bytes},
                               {access, access_bytes}, accessors);
  Heaps heaps;
  (*heaps)[context_id].context = context;
  (*heaps)[context_id].ranges[address] = range;
}

// Returns whether it has that many.
EXPORT u64 hostcall_extend_range(u64 context_id, u64 address, u64 bytes) {
  Heaps heaps;
  ContextHeap& heap = (*heaps)[context_id];
  return !heap.agent && heap.ranges.contains(address) && heap.ranges[address]->extend(bytes);
}

// `choice` is the word on the device that tells malloc its heap.
EXPORT void hostcall_plan_fallback(u64 context_id, Header* job, u64 blocks, u64 bits, u32 groups,
                                   u64 choice, CUstream stream) {
  Heaps heaps;
  ContextHeap& heap = heaps->at(context_id);
  heap.memory = std::make_shared<HeapMemory>(heap.ranges.at(blocks), heap.ranges.at(bits), groups);
  heap.job = job;
  heap.choice = choice;
  heap.stream = stream;
}

// Before the job's segment goes.
EXPORT void hostcall_cancel_fallback(u64 context_id) { (*Heaps())[context_id].job = nullptr; }

EXPORT void hostcall_plan_free(u64 context_id, const char* code, size_t size, u64 offset, u64 table,
                               u64 low, u64 high) {
  (*Heaps())[context_id].free_trampoline = {{code, size}, offset, table, low, high};
}

}  // namespace hostcall
