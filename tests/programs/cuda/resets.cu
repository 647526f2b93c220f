// After each reset, prints its count of descriptors, and whether its old heap block is still
// mapped.
#include <cuda.h>
#include <dirent.h>

#include <cstdio>

__device__ void* block;

__global__ void k(int round) {
  block = malloc(64);
  printf("round %d\n", round);
}

int descriptors() {
  int count = 0;
  DIR* directory = opendir("/proc/self/fd");
  while (readdir(directory)) count++;
  closedir(directory);
  return count;
}

int main() {
  for (int round = 0; round < 4; round++) {
    void* address;
    CUmemGenericAllocationHandle handle;
    k<<<1, 1>>>(round);
    if (cudaMemcpyFromSymbol(&address, block, sizeof address)) return 1;
    if (cuMemRetainAllocationHandle(&handle, address) || cuMemRelease(handle)) return 2;
    if (cudaDeviceReset() || cudaFree(0)) return 3;
    printf("host %d %d\n", descriptors(), !cuMemRetainAllocationHandle(&handle, address));
  }
}
