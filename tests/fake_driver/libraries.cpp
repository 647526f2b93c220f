// Libraries that allocate, for their names and for how they are linked. With PROFILER it is torch's
// libc10. Otherwise it is torch's allocator, and under other names a library that takes memory.
#include <cuda.h>

#include <cstdint>

namespace c10 {
struct Device {
  int8_t type, index;
};
void reportMemoryUsageToProfiler(void*, int64_t, size_t, size_t, Device);
void reportOutOfMemoryToProfiler(int64_t, size_t, size_t, Device);
}  // namespace c10

#ifdef PROFILER

int64_t profiled;
void c10::reportMemoryUsageToProfiler(void*, int64_t size, size_t, size_t, Device) {
  profiled += size;
}
void c10::reportOutOfMemoryToProfiler(int64_t, size_t, size_t, Device) {}

#else

constexpr size_t segment_bytes = 64 << 20;

extern "C" uint64_t take(size_t size) {
  CUdeviceptr address = 0;
  return cuMemAlloc(&address, size) ? 0 : address;
}

// It uses no room twice.
extern "C" uint64_t make_tensor(int64_t size) {
  static uint64_t next, end;
  if (next + size > end && (next = take(segment_bytes))) end = next + segment_bytes;
  if (!next) return end = 0, c10::reportOutOfMemoryToProfiler(size, 0, 0, {1, 0}), 0;
  c10::reportMemoryUsageToProfiler((void*)next, size, 0, 0, {1, 0});
  return (next += size) - size;
}

extern "C" void reuse_tensor(void* address, int64_t size) {
  c10::reportMemoryUsageToProfiler(address, size, 0, 0, {1, 0});
}

extern "C" void drop_tensor(void* address, int64_t size) {
  c10::reportMemoryUsageToProfiler(address, -size, 0, 0, {1, 0});
}

#endif
