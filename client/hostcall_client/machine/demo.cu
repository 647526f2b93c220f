// A particle simulation with two bugs.
struct Trail {
  float points[16];
};

extern "C" __global__ void seed(Trail** trails, int* cells) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  trails[i] = new Trail;
  cells[i] = i * 7 % 1000;
  if (threadIdx.x == 0) printf("particle %d starts in cell %d\n", i, cells[i]);
}

extern "C" __global__ void retire(Trail** trails) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i % 10 == 0) return;  // forgets the trail
  delete trails[i];
}

extern "C" __global__ void deposit(const int* cells, float* grid, int size) {
  int cell = cells[blockIdx.x * blockDim.x + threadIdx.x];
  assert(cell < size);
  atomicAdd(&grid[cell], 1.0f);
}
