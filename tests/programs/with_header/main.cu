#include "kernels.h"

void launch_other();

int main(int count, char**) {
  int* out;
  cudaMallocManaged(&out, 34 * sizeof(int));
  cudaMemset(out, 0, 34 * sizeof(int));
  uses<<<1, 32>>>(out, 30);
  launch_other();
  if (cudaDeviceSynchronize()) return 1;
  printf("%d %d %d\n", out[31], out[32], out[33]);
  if (count > 1) spans<<<1, 32>>>(out, 31);
  return cudaDeviceSynchronize() == cudaErrorAssert ? 7 : 0;
}
