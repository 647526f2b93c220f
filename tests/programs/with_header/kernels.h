#include <hostcall.cuh>

extern "C" __global__ void uses(int* out, int n) {
  int i = threadIdx.x;
  hc::mark("started", 7);
  if (i == 0) hc::print("of", n, 0.5f);
  HC_CHECK(i < n, "thread %d", i);
  auto doubled = hc::call<int>("twice", i);
  out[i] = doubled.ok() ? doubled.value : -1;
  if (hc::first(3)) atomicAdd(out + 32, 1);
  if (i == 0) out[33] = hc::flush();
}

extern "C" __global__ void spans(int* out, int n) {
  hc::span<int> all(out, n);
  all[threadIdx.x] = 1;
}
