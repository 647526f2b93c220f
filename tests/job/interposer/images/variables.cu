// For the tests of running a launch again: a variable of each kind.
__device__ int counter;
__device__ bool ready = true;
__constant__ int weights[4];

extern "C" __global__ void first(int* p) { *p = ready ? weights[counter++] : 0; }
