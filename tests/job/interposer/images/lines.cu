// For the tests of core dumps: the user's store goes through two inlined functions of a library.
#line 1 "/usr/include/library.h"
__device__ __forceinline__ void put(int* at) { *at = 1; }
__device__ __forceinline__ void put_far(int* at) { put(at + 1000); }
#line 1 "/project/kernels.cu"
extern "C" __global__ void first(int* p) {
  __syncthreads();
  put_far(p);
}
