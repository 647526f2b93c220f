// helpers [abort]: what a library's headers do on behalf of the user's lines.
#include <thrust/execution_policy.h>
#include <thrust/memory.h>

#include <cassert>
#include <cstdio>

#include "third_party/mesh.h"

struct Scratch {
  float* values;
  __device__ explicit Scratch(int count) : values(new float[count]) {}
};

__global__ void prepare(float** kept) {
  kept[0] = Scratch(10).values;  // by a constructor
  kept[1] = thrust::malloc<float>(thrust::seq, 20).get();
  kept[2] = mesh::weights(30);
}

__global__ void advance(int cells) {
  if (threadIdx.x == 1) mesh::give_up("the step is too long");
  if (threadIdx.x >= cells) mesh::give_up("no such cell");
}

int main(int count, char**) {
  float** kept;
  cudaMalloc(&kept, 3 * sizeof *kept);
  prepare<<<1, 1>>>(kept);
  if (count > 1) advance<<<1, 20>>>(17);
  puts(cudaGetErrorName(cudaDeviceSynchronize()));
  cudaFree(kept);
}
