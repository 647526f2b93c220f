// Asking ahead for memory that is about to be written.
#pragma once

namespace hostcall {

// It takes the cache line from any other core, such as the stream poller's. On x86-64,
// __builtin_prefetch would only share it.
inline void prefetch_to_write(const void* address) {
#if defined(__x86_64__)
  asm volatile("prefetchw %a0" : : "p"(address));
#else
  __builtin_prefetch(address, 1);
#endif
}

}  // namespace hostcall
