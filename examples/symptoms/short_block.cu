// A copy that is refused: the block's size was given in elements, and the copy's in bytes.
#include <cstdio>
#include <vector>

int main() {
  std::vector<float> heights(1000);
  float* on_gpu;
  cudaMalloc(&on_gpu, heights.size());
  size_t bytes = heights.size() * sizeof(float);
  cudaError_t error = cudaMemcpy(on_gpu, heights.data(), bytes, cudaMemcpyHostToDevice);
  printf("cudaMemcpy: %s\n", cudaGetErrorString(error));
  return error != cudaSuccess;
}
