#include <hostcall.cuh>

__global__ void other(float x) { HC_FINITE(x); }

void launch_other() { other<<<1, 1>>>(1); }
