#include <cstdio>

__device__ void never() { printf("never\n"); }
