#include <cassert>
#include <cstdio>

__global__ void below(int n) {
  if (!blockIdx.x && !threadIdx.x) printf("checking\n");
  assert(blockIdx.x * blockDim.x + threadIdx.x < n);
}

int main() {
  below<<<4, 256>>>(1000);
  bool asserted = cudaDeviceSynchronize() == cudaErrorAssert;
  printf("%s\n", asserted ? "asserted" : "went on");
  return asserted ? 7 : 0;
}
