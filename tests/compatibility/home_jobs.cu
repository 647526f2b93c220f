// The kernels of the jobs in a recorded home.
#include <hostcall.cuh>

__global__ void say(int step) {
  printf("step %d block %d thread %d: %.2f %s\n", step, blockIdx.x, threadIdx.x, step / 3., "é");
}

__global__ void odd() {
  printf("same\n");
  printf("piece %d", threadIdx.x);
  __syncthreads();
  printf(" joined\n");
  if (!threadIdx.x) printf("\x1b[2J\xff %lld %y\n", 1ll << 40);
}

__global__ void setup(void** kept) { kept[threadIdx.x] = malloc(10 + threadIdx.x); }

__global__ void step(void** kept, int n) {
  kept[8 + n] = malloc(1000);
  free(kept[4]);
  kept[4] = malloc(100);
}

__global__ void give(void** kept) { free(kept[threadIdx.x]); }

__global__ void misuse(size_t too_much) {
  HC_CHECK(threadIdx.x == 0, "thread %d", threadIdx.x);
  if (threadIdx.x) return;
  char* volatile block = (char*)malloc(64);
  free(block + 1);
  free(block);
  free(block);
  block = (char*)malloc(too_much);
  hc::call<int>("nobody");
}

__global__ void asserts(int n) { assert(threadIdx.x < n); }

__global__ void overruns(int* values) { hc::span<int>(values, 2)[threadIdx.x] = 1; }

__global__ void traps() { __trap(); }

__global__ void hangs(volatile int* never) {
  hc::mark(blockIdx.x ? "consume" : "produce", 7);
  printf("waiting\n");
  for (int i = 0; i < 60000 && !*never; i++) __nanosleep(1000000);
}

__global__ void churns(int rounds) {
  for (int i = 0; i < rounds; i++) {
    void* volatile block = malloc(16 + i % 3);
    if (i == 0) printf("%p\n", block);
    if (i % 1000) free(block);
  }
}
