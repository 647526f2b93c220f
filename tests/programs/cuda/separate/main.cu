#include "library.h"

__global__ void top() {
  if (threadIdx.x) return;
  printf("top\n");
  report(5);
}

int main() {
  top<<<1, 1024>>>();
  return cudaGetLastError() + cudaDeviceSynchronize();
}
