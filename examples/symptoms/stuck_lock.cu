// A hang: one block leaves without giving back the lock. The others give up after some 15 s.
__global__ void add(int* lock, int* total) {
  if (threadIdx.x) return;
  long long end = clock64() + 30'000'000'000;
  while (atomicCAS(lock, 0, 1) && clock64() < end) continue;
  if (atomicAdd(total, 1) == 2) return;
  atomicExch(lock, 0);
}

__global__ void scale(int* total) { *total *= 2; }

int main() {
  int* words;
  cudaMalloc(&words, 2 * sizeof *words);
  cudaMemset(words, 0, 2 * sizeof *words);
  add<<<8, 32>>>(words, words + 1);
  scale<<<1, 1>>>(words + 1);
  return cudaDeviceSynchronize();
}
