// The runtime's view of a CPU: every thread is a warp of one lane.
#pragma once

#include <stdlib.h>
#include <time.h>

#include "../layout.h"
#include "thread.h"

namespace hostcall {

inline u64 load(const u64* word) { return __atomic_load_n(word, __ATOMIC_ACQUIRE); }
inline WordPair load_pair(const u64* words) { return {load(words), load(words + 1)}; }
inline void store(u64* word, u64 value) { __atomic_store_n(word, value, __ATOMIC_RELEASE); }
inline u64 fetch_add(u64* word, u64 n) { return __atomic_fetch_add(word, n, __ATOMIC_ACQ_REL); }
inline u64 fetch_or(u64* word, u64 bits) { return __atomic_fetch_or(word, bits, __ATOMIC_ACQ_REL); }
inline u64 fetch_and(u64* word, u64 bits) {
  return __atomic_fetch_and(word, bits, __ATOMIC_ACQ_REL);
}
inline u64 exchange(u64* word, u64 n) { return __atomic_exchange_n(word, n, __ATOMIC_ACQ_REL); }
inline u64 compare_swap(u64* word, u64 old, u64 value) {
  __atomic_compare_exchange_n(word, &old, value, false, __ATOMIC_ACQ_REL, __ATOMIC_ACQUIRE);
  return old;
}
// The operations above already acquire and release.
inline void fence() {}
inline u64 release_add(u64* word, u64 n) { return fetch_add(word, n); }
inline void release_and(u64* word, u64 bits) { fetch_and(word, bits); }

inline u64 peek(const u64* word) { return load(word); }

inline void fence_system() {}
inline void store_host(u32* word, u32 value) { __atomic_store_n(word, value, __ATOMIC_RELEASE); }
inline Unit load_unit(const Unit* unit) {
  u32 tag = __atomic_load_n(&unit->tag, __ATOMIC_ACQUIRE);
  return {{unit->words[0], unit->words[1], unit->words[2]}, tag};
}
inline u64 load_host(const u64* word) { return load(word); }
inline void store_host(u64* word, u64 value) { store(word, value); }
// The tag goes last: whoever sees it must see the words.
inline void store_unit(Unit* unit, u32 a, u32 b, u32 c, u32 tag) {
  unit->words[0] = a;
  unit->words[1] = b;
  unit->words[2] = c;
  __atomic_store_n(&unit->tag, tag, __ATOMIC_RELEASE);
}
inline void store_unit_if(bool wanted, Unit* unit, u32 a, u32 b, u32 c, u32 tag) {
  if (wanted) store_unit(unit, a, b, c, tag);
}
inline u32 load_if(u32 wanted, const u32* word) { return wanted ? *word : 0; }

inline u64 now() {
  timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec * 1000000000ull + time.tv_nsec;
}
inline void nap(u32 nanoseconds) {
  timespec time{0, nanoseconds};
  nanosleep(&time, nullptr);
}

// There is no bus here whose crossings it would spare.
inline void spin(u32) {}
// What to add to a nap in a wait that began at `since`. Threads that keep waking take the cores
// from the daemon that they are waiting for.
inline u32 back_off(u64 since) {
  u64 half = (now() - since) / 2;
  return half < 20000000 ? half : 20000000;
}

inline u32 lane() { return 0; }
inline u32 count_bits(u32 bits) { return __builtin_popcount(bits); }
inline u32 lowest_bit(u32 bits) { return __builtin_ctz(bits); }
inline u32 lowest_bit64(u64 bits) { return __builtin_ctzll(bits); }
inline u32 highest_bit(u32 bits) { return 31 - __builtin_clz(bits); }
inline u32 active_lanes() { return 1; }
template <class T>
u32 lanes_with(u32 lanes, T) {
  return lanes;
}
template <class T>
T from_lane(u32, T value, u32) {
  return value;
}
inline u32 lanes_where(u32 lanes, bool holds) { return holds ? lanes : 0; }
inline bool in_all_lanes(u32, bool holds) { return holds; }
inline void sync_lanes(u32) {}

inline u32 launch_id() { return cpu::self.launch; }
inline u32 processor() { return cpu::self.block.x % 8; }
inline u32 warp_slot() { return cpu::self.slot; }
inline uint3 grid_size() { return cpu::self.grid_size; }
inline uint3 thread_index() { return cpu::self.thread; }
inline uint3 block_index() { return cpu::self.block; }
inline uint3 block_size() { return cpu::self.block_size; }

inline void* native_malloc(u64 size, u64 alignment) {
  void* block = nullptr;
  return posix_memalign(&block, alignment < 16 ? 16 : alignment, size) ? nullptr : block;
}
inline void native_free(void* block) { ::free(block); }

}  // namespace hostcall
