// kernels.cu in a module that uses hc::.
#include <hostcall.cuh>

#include "kernels.cu"

extern "C" __global__ void limited(int* p) { *p = hc::first(3); }
