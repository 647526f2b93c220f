// faults KIND [abort]: one kernel of three fails in that way. Prints what each later call returns,
// and whether the last kernel ran.
#include <unistd.h>

#include <cassert>
#include <cstdio>
#include <cstdlib>
#include <string>

__device__ __forceinline__ void clear(int* at) { __stcs(at, 0); }        // store
__device__ __noinline__ int fetch(volatile int* at) { return *at + 1; }  // load

__device__ __noinline__ int descend(int depth, int* p) {
  volatile int frame[64];
  frame[depth & 63] = depth;
  return depth ? descend(depth - 1, p) + frame[*p & 63] : 0;
}

__device__ __noinline__ void give_up(const char* who) {
  printf("%s cannot go on\n", who);
  __trap();  // trap
}

__global__ void before(int* p) { p[threadIdx.x] = 1; }
__global__ void after(int* ran) { *ran = 1; }

#define CHOSEN (blockIdx.x == 1 && threadIdx.x == 37)
__global__ void store(int* p, long far) {
  if (CHOSEN) clear(p + far);
}
__global__ void load(int* p, long far) {
  if (CHOSEN) *p = fetch(p + far);
}
__global__ void misaligned(int* p, long) {
  if (CHOSEN) *p = *(int*)((char*)p + 1 + *p);  // misaligned
}
__global__ void shared(int* p, long far) {
  __shared__ volatile int few[32];
  if (CHOSEN) *p = few[far >> 20];  // shared
}
__global__ void trap(int*, long) {
  if (CHOSEN) give_up("this");
}
__global__ void instruction(int* p, long) {
  if (blockIdx.x == 1) asm volatile("bar.sync 1, %0;" ::"r"(*p + 32));  // instruction
}
__global__ void overflow(int* p, long) {
  if (CHOSEN) *p = descend(100000, p);
}
__global__ void jump(int* p, long far) {
  if (CHOSEN) ((void (*)())(far << 8))();
}
__global__ void check(int*, long) { assert(!CHOSEN); }  // check

int main(int count, char** words) {
  std::string kind = words[1];
  auto* kernel = store;
#define CHOOSE(name) kernel = kind == #name ? name : kernel
  CHOOSE(load), CHOOSE(misaligned), CHOOSE(shared), CHOOSE(trap), CHOOSE(instruction);
  CHOOSE(overflow), CHOOSE(jump), CHOOSE(check);
  int *p, *ran, word;
  cudaMalloc(&p, 4096);
  cudaHostAlloc(&ran, 4, 0);
  after<<<1, 1>>>(p);  // so that it is loaded
  *ran = 0;
  before<<<1, 32>>>(p);
  kernel<<<2, 64>>>(p, 1l << 38);  // the culprit
  after<<<1, 1>>>(ran);
  int waited = cudaDeviceSynchronize(), copied = cudaMemcpy(&word, p, 4, cudaMemcpyDeviceToHost);
  usleep(300000);
  printf("%d %d %d, ran %d\n", waited, copied, cudaDeviceSynchronize(), *ran);
  fflush(stdout);
  if (count > 2) abort();
}
