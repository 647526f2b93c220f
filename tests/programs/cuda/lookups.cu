// lookups BLOCKS: one thread follows an index that is far too large.
#include <cstdio>
#include <cstdlib>

__global__ void look_up(const float* table, const long* rows, float* out) {
  int at = blockIdx.x * blockDim.x + threadIdx.x;
  long row = rows[at];
  out[at] = table[row];  // the load
}

int main(int, char** words) {
  int blocks = atoi(words[1]), count = 256 * blocks;
  float *table, *out;
  long *rows, far = 1l << 36;
  cudaMalloc(&table, 4096), cudaMalloc(&out, 4 * count), cudaMalloc(&rows, 8 * count);
  cudaMemset(rows, 0, 8 * count);
  cudaMemcpy(rows + count - 9, &far, 8, cudaMemcpyHostToDevice);
  look_up<<<blocks, 256>>>(table, rows, out);
  printf("%d\n", cudaDeviceSynchronize());
}
