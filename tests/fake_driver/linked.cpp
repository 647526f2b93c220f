// A program that links the driver: `linked IMAGE SCRIPT`. It ends with 7 after a fault.
#include <cuda.h>

#include <cstdio>

static CUfunction kernel;

__attribute__((noinline)) static int step(char* script) {
  void* arguments[] = {&script};
  CUlaunchConfig shape = {2, 1, 1, 3, 1, 1};
  return cuLaunchKernelEx(&shape, kernel, arguments, nullptr) + 1;
}

int main(int, char** given) {
  CUcontext context;
  CUlibrary library;
  if (cuInit(0)) return std::puts("no GPU"), 0;
  cuDevicePrimaryCtxRetain(&context, 0);
  cuCtxSetCurrent(context);
  cuLibraryLoadFromFile(&library, given[1], 0, 0, 0, 0, 0, 0);
  cuLibraryGetKernel(reinterpret_cast<CUkernel*>(&kernel), library, "first");
  char nothing[] = "";
  std::puts("before");
  step(nothing);
  cuCtxSynchronize();
  step(given[2]);
  int fault = cuCtxSynchronize();
  std::puts("after");
  return fault ? 7 : 0;
}
