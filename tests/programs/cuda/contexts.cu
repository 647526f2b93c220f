// The runtime's kernels and a managed variable, in the primary context and in another.
#include <cuda.h>

#include <cstdio>

__managed__ int turns;

__global__ void turn() {
  void* volatile block = malloc(1 << 20);
  printf("turn %d\n", ++turns);
  free(block);
}

int main() {
  CUcontext contexts[2];
  if (cudaFree(0) || cuCtxGetCurrent(contexts) || cuCtxCreate(contexts + 1, nullptr, 0, 0))
    return 1;
  for (int i = 0; i < 4; i++) {
    cuCtxSetCurrent(contexts[i % 2]);
    turn<<<1, 1>>>();
    if (cudaDeviceSynchronize()) return 2;
  }
  cuCtxDestroy(contexts[1]);
  cuCtxSetCurrent(contexts[0]);
  turn<<<1, 1>>>();
  return cudaDeviceSynchronize();
}
