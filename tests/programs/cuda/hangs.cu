// hangs [lock]: a kernel that stands for 40 s, with two launches behind it.
#include <cstdio>

#define LONG 70'000'000'000  // cycles
// clang-format off

__global__ void meet(int* out) {
  __shared__ volatile int all_here;
  all_here = 0;
  __syncthreads();
  if (blockIdx.x == 3 && threadIdx.x / 32 == 2)
    for (long long start = clock64(); !all_here && clock64() - start < LONG;) {}  // flag
  __syncthreads();  // barrier
  all_here = 1;
  out[threadIdx.x] = 1;
}

__global__ void take_lock(int* lock) {
  if (threadIdx.x) return;
  for (long long start = clock64(); atomicCAS(lock, 0, 1) && clock64() - start < LONG;) {}  // lock
}

__global__ void later(int* out) { out[1] = 2; }

int main(int count, char**) {
  int* p;
  cudaMalloc(&p, 4096);
  cudaMemset(p, 0, 4096);
  later<<<1, 1>>>(p);
  (count > 1 ? take_lock : meet)<<<6, 128>>>(p);  // the culprit
  later<<<1, 1>>>(p);
  later<<<1, 1>>>(p);
  puts("launched");
  fflush(stdout);
  return cudaDeviceSynchronize();
}
