// A program that links the driver, and leaks a block in each frame. With an argument it then
// aborts.
#include <cuda.h>

#include <cstdlib>

// It is made before the first allocation, so it is destroyed after hostcall's exit hook has run.
struct Cache {
  CUdeviceptr block = 0;
  ~Cache() { cuMemFree(block); }
} cache;

void frame() {
  CUdeviceptr kept, scratch;
  cuMemAlloc(&scratch, 4096);
  cuMemAlloc(&kept, 1 << 20);
  cuMemFree(scratch);
}

int main(int count, char**) {
  CUcontext context;
  cuInit(0);
  cuDevicePrimaryCtxRetain(&context, 0);
  cuCtxSetCurrent(context);
  if (count == 1) cuMemAlloc(&cache.block, 512);
  for (int i = 0; i < 200; i++) frame();
  if (count > 1) abort();
}
