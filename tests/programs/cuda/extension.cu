#include <cstdio>

__global__ void extended() { printf("extension %d\n", threadIdx.x); }

extern "C" void launch() { extended<<<1, 2>>>(); }
