// The runtime's view of an NVIDIA GPU, from sm_70 and PTX 8.4.
#pragma once

#include "layout.h"

extern "C" {
#ifndef __CUDACC_RTC__
// nvcc knows this name as the C library's alone, so nvcc/wrapper.py puts it back in the PTX.
#define vprintf hostcall_cuda_vprintf
__device__ void __assertfail(const char*, const char*, unsigned, const char*, size_t);
#endif
__device__ int vprintf(const char* format, const char* arguments);
__device__ void* __cuda_syscall_aligned_malloc(size_t size, size_t alignment);
}

namespace hostcall {

// ---- Device memory: relaxed, at device scope

HOSTCALL_INLINE u64 load(const u64* word) {
  u64 value;
  asm volatile("ld.relaxed.gpu.u64 %0, [%1];" : "=l"(value) : "l"(word) : "memory");
  return value;
}
HOSTCALL_INLINE WordPair load_pair(const u64* words) {
  WordPair pair;
  asm volatile("ld.relaxed.gpu.v2.u64 {%0, %1}, [%2];"
               : "=l"(pair.first), "=l"(pair.second)
               : "l"(words)
               : "memory");
  return pair;
}
HOSTCALL_INLINE void store(u64* word, u64 value) {
  asm volatile("st.relaxed.gpu.u64 [%0], %1;" ::"l"(word), "l"(value) : "memory");
}
// In PTX, since the compiler wraps atomicAdd in a warp reduction that one lane has no use for.
HOSTCALL_INLINE u64 fetch_add(u64* word, u64 value) {
  u64 before;
  asm volatile("atom.relaxed.gpu.global.add.u64 %0, [%1], %2;"
               : "=l"(before)
               : "l"(__cvta_generic_to_global(word)), "l"(value)
               : "memory");
  return before;
}
// Or each atomic would come with code for shared and local memory.
HOSTCALL_INLINE u64* in_global(u64* word) {
  __builtin_assume(__isGlobal(word));
  return word;
}
HOSTCALL_INLINE u64 fetch_or(u64* word, u64 bits) { return atomicOr(in_global(word), bits); }
HOSTCALL_INLINE u64 fetch_and(u64* word, u64 bits) { return atomicAnd(in_global(word), bits); }
HOSTCALL_INLINE u64 exchange(u64* word, u64 value) { return atomicExch(in_global(word), value); }
HOSTCALL_INLINE u64 compare_swap(u64* word, u64 old, u64 value) {
  return atomicCAS(in_global(word), old, value);
}
HOSTCALL_INLINE void fence() { asm volatile("fence.acq_rel.gpu;" ::: "memory"); }

// These come after all that the thread has done or seen. A fence would also empty the
// multiprocessor's cache.
HOSTCALL_INLINE u64 release_add(u64* word, u64 value) {
  u64 before;
  asm volatile("atom.release.gpu.global.add.u64 %0, [%1], %2;"
               : "=l"(before)
               : "l"(__cvta_generic_to_global(word)), "l"(value)
               : "memory");
  return before;
}
HOSTCALL_INLINE void release_and(u64* word, u64 bits) {
  asm volatile("red.release.gpu.global.and.b64 [%0], %1;"
               :
               : "l"(__cvta_generic_to_global(word)), "l"(bits)
               : "memory");
}

// From the cache, so it may be old.
HOSTCALL_INLINE u64 peek(const u64* word) {
  u64 value;
  asm volatile("ld.ca.u64 %0, [%1];" : "=l"(value) : "l"(word));
  return value;
}

// ---- The segment

HOSTCALL_INLINE void fence_system() { __threadfence_system(); }
HOSTCALL_INLINE void store_host(u32* word, u32 value) {
  asm volatile("st.relaxed.sys.u32 [%0], %1;" ::"l"(word), "r"(value) : "memory");
}
HOSTCALL_INLINE Unit load_unit(const Unit* unit) {
  u64 low, high;
  asm volatile("{ .reg .b128 v; ld.relaxed.sys.global.b128 v, [%2]; mov.b128 {%0, %1}, v; }"
               : "=l"(low), "=l"(high)
               : "l"(__cvta_generic_to_global(unit))
               : "memory");
  return {{u32(low), u32(low >> 32), u32(high)}, u32(high >> 32)};
}
HOSTCALL_INLINE u64 load_host(const u64* word) {
  u64 value;
  asm volatile("ld.relaxed.sys.u64 %0, [%1];" : "=l"(value) : "l"(word) : "memory");
  return value;
}
HOSTCALL_INLINE void store_host(u64* word, u64 value) {
  asm volatile("st.relaxed.sys.u64 [%0], %1;" ::"l"(word), "l"(value) : "memory");
}
// A b128 store is one access. A vector store would be four, and the tag could arrive first.
HOSTCALL_INLINE void store_unit(Unit* unit, u32 a, u32 b, u32 c, u32 tag) {
  asm volatile("{ .reg .b128 v; mov.b128 v, {%1, %2}; st.relaxed.sys.global.b128 [%0], v; }"
               :
               : "l"(__cvta_generic_to_global(unit)), "l"(u64(b) << 32 | a), "l"(u64(tag) << 32 | c)
               : "memory");
}

// These two take no branch, across which the assembler would not move other work.
HOSTCALL_INLINE void store_unit_if(bool wanted, Unit* unit, u32 a, u32 b, u32 c, u32 tag) {
  asm volatile(
      "{ .reg .pred p; .reg .b128 v; setp.ne.u32 p, %3, 0; mov.b128 v, {%1, %2};"
      " @p st.relaxed.sys.global.b128 [%0], v; }"
      :
      : "l"(__cvta_generic_to_global(unit)), "l"(u64(b) << 32 | a), "l"(u64(tag) << 32 | c),
        "r"(u32(wanted))
      : "memory");
}
HOSTCALL_INLINE u32 load_if(u32 wanted, const u32* word) {
  u32 value = 0;
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %2, 0; @p ld.u32 %0, [%1]; }"
               : "+r"(value)
               : "l"(word), "r"(wanted)
               : "memory");
  return value;
}

// ---- Time

HOSTCALL_INLINE u64 now() {
  u64 nanoseconds;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(nanoseconds));
  return nanoseconds;
}
HOSTCALL_INLINE void nap(u32 nanoseconds) { __nanosleep(nanoseconds); }
// For a wait that is shorter than any nap.
HOSTCALL_INLINE void spin(u32 cycles) {
  for (u32 start = clock(); u32(clock()) - start < cycles;) continue;
}
// A waiting warp takes no core from the daemon, so its naps need not grow.
HOSTCALL_INLINE u32 back_off(u64) { return 0; }

// ---- The warp

HOSTCALL_INLINE u32 lane() {
  u32 id;
  asm("mov.u32 %0, %%laneid;" : "=r"(id));
  return id;
}
HOSTCALL_INLINE u32 count_bits(u32 bits) { return __popc(bits); }
HOSTCALL_INLINE u32 lowest_bit(u32 bits) { return __ffs(bits) - 1; }
HOSTCALL_INLINE u32 lowest_bit64(u64 bits) { return __ffsll(bits) - 1; }
HOSTCALL_INLINE u32 highest_bit(u32 bits) { return 31 - __clz(bits); }
// For use at once. A mask that is kept across a wait must come from `lanes_with`.
HOSTCALL_INLINE u32 active_lanes() { return __activemask(); }

// While lanes wait, others of their warp can run on into a later call, and the two can then reach
// one `sync_lanes` together, with different masks. If the assembler believes that a mask is the
// same in all lanes, it looks at one lane's, and lets the rest by without their partners, who then
// wait for ever. The lane's own bit changes nothing, but keeps the assembler from believing that.
template <class T>
HOSTCALL_INLINE u32 lanes_with(u32 lanes, T value) {
  return __match_any_sync(lanes, value) | 1u << lane();
}
template <class T>
HOSTCALL_INLINE T from_lane(u32 lanes, T value, u32 source) {
  return __shfl_sync(lanes, value, source);
}
HOSTCALL_INLINE u32 lanes_where(u32 lanes, bool holds) { return __ballot_sync(lanes, holds); }
HOSTCALL_INLINE bool in_all_lanes(u32 lanes, bool holds) { return __all_sync(lanes, holds); }
HOSTCALL_INLINE void sync_lanes(u32 lanes) { __syncwarp(lanes); }

// ---- The grid

HOSTCALL_INLINE u32 launch_id() {
  u64 id;
  asm("mov.u64 %0, %%gridid;" : "=l"(id));
  return u32(id);
}
// Only a hint: a thread can move.
HOSTCALL_INLINE u32 processor() {
  u32 id;
  asm("mov.u32 %0, %%smid;" : "=r"(id));
  return id;
}
// Where the warp runs. It can move only if the GPU is taken for another process.
HOSTCALL_INLINE u32 warp_slot() {
  u32 warp;
  asm volatile("mov.u32 %0, %%warpid;" : "=r"(warp));
  return (processor() * 64 + warp) % marker_slots;
}
HOSTCALL_INLINE uint3 grid_size() { return {gridDim.x, gridDim.y, gridDim.z}; }
HOSTCALL_INLINE uint3 thread_index() { return threadIdx; }
HOSTCALL_INLINE uint3 block_index() { return blockIdx; }
HOSTCALL_INLINE uint3 block_size() { return {blockDim.x, blockDim.y, blockDim.z}; }

// ---- CUDA's own heap

HOSTCALL_INLINE void* native_malloc(u64 size, u64 alignment) {
  return alignment ? __cuda_syscall_aligned_malloc(size, alignment) : ::malloc(size);
}
HOSTCALL_INLINE void native_free(void* block) { ::free(block); }

}  // namespace hostcall
