// Missing lines: a million threads print, which is more than CUDA's buffer holds.
#include <cstdio>

__global__ void visit() {
  int cell = blockIdx.x * blockDim.x + threadIdx.x;
  printf("cell %d is %s\n", cell, cell == 1234 ? "broken" : "fine");
}

int main() {
  visit<<<1000, 1000>>>();
  return cudaDeviceSynchronize();
}
