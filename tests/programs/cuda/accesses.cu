// accesses KIND: a kernel makes that kind of bad access.
#include <string>

struct Rows {
  int count;
  float* values;
};

__device__ __noinline__ float fold(const float* terms, int depth) {
  return depth ? sinf(fold(terms, depth - 1)) * terms[depth & 7] + depth : 0;
}

__global__ void nest(float* terms, int depth) { *terms = fold(terms, depth); }
__global__ void fill(Rows rows, long at) { rows.values[at] = rows.count; }
__global__ void tally(int* counter) { atomicAdd(counter, 1); }
__global__ void stage(float* out, int at) {
  extern __shared__ volatile float tile[];
  *out = tile[at];
}

int main(int, char** words) {
  std::string kind = words[1];
  const long count = 16 << 20;
  float *small, *first, *second;
  // Code is loaded now, so that nothing comes between the two blocks or takes the place of one.
  cudaMalloc(&small, 64);
  fill<<<1, 1>>>({0, small}, 0);
  cudaDeviceSynchronize();
  cudaMalloc(&first, 4 * count), cudaMalloc(&second, 4 * count);
  float *low = first < second ? first : second, *high = first < second ? second : first;
  cudaFree(high);  // let go
  if (kind == "recursion") nest<<<1, 32>>>(low, 2000);
  if (kind == "shared") stage<<<1, 1, 256>>>(low, 1 << 14);
  if (kind == "null") tally<<<1, 1>>>(nullptr);
  if (kind == "freed") fill<<<1, 1>>>({3, high}, 5000);
  if (kind == "overrun") fill<<<1, 1>>>({3, low}, count);
  return cudaDeviceSynchronize() != cudaSuccess;
}
