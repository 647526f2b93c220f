// An illegal memory access: a cell with no neighbour has -1, which is read as unsigned.
#include <cstdio>

__global__ void find_neighbours(unsigned* next) { next[threadIdx.x] = threadIdx.x - 1; }

__global__ void smooth(const unsigned* next, float* heat) {
  float other = heat[next[threadIdx.x]];
  heat[threadIdx.x] = (heat[threadIdx.x] + other) / 2;
}

__global__ void cool(float* heat) { heat[threadIdx.x] *= 0.99f; }

int main() {
  unsigned* next;
  float *heat, first;
  cudaMalloc(&next, 256 * sizeof *next);
  cudaMalloc(&heat, 256 * sizeof *heat);
  find_neighbours<<<1, 256>>>(next);
  smooth<<<1, 256>>>(next, heat);
  cool<<<1, 256>>>(heat);
  cudaError_t status = cudaMemcpy(&first, heat, sizeof first, cudaMemcpyDeviceToHost);
  printf("cudaMemcpy: %s\n", cudaGetErrorString(status));
  return status != cudaSuccess;
}
