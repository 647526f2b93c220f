#include "library.h"

__device__ void report(int n) { printf("library %d\n", n); }
