// Missing lines: a million threads print, which is more than CUDA's buffer holds.
#include <cstdio>

__global__ void visit() {
  int cell = blockIdx.x * blockDim.x + threadIdx.x;
  printf("cell %d has density %d\n", cell, cell == 1234 ? -1 : 1);
}

int main() {
  visit<<<1000, 1000>>>();
  return cudaDeviceSynchronize();
}
