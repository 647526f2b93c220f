// Allocates in every way, and frees all but one block of each. The argument chooses a misuse.
#include <cuda.h>

#include <cassert>
#include <cstdio>
#include <cstdlib>
#include <cstring>

#define CHECK(call) \
  if (int status = (call)) printf("%s gave %d\n", #call, status), exit(9)

__global__ void shade(float* pixels, int count) {
  assert(threadIdx.x < count);
  pixels[threadIdx.x] = 1;
}

__global__ void doubled(volatile float* value) { *value = 2 * *value; }

__global__ void overrun(int count) {
  int* values = new int[count];
  for (int i = 0; i <= count; i++) ((volatile int*)values)[i] = i;
  if (threadIdx.x % 2) delete[] values;
}

void frame() {
  float* pixels;
  CHECK(cudaMalloc(&pixels, 1 << 20));  // each frame
  shade<<<1, 256>>>(pixels, 256);
}

// compute-sanitizer counts these.
void with_pointers(bool frees, cudaStream_t stream) {
  void *plain, *pitched, *managed, *ordered, *pinned;
  size_t pitch;
  CHECK(cudaMalloc(&plain, 1000));                   // plain
  CHECK(cudaMallocPitch(&pitched, &pitch, 500, 3));  // pitched
  CHECK(cudaMallocManaged(&managed, 1001));          // managed
  CHECK(cudaMallocAsync(&ordered, 1002, stream));    // stream-ordered
  CHECK(cudaMallocHost(&pinned, 1003));              // pinned
  if (!frees) return;
  CHECK(cudaFree(plain) || cudaFree(pitched) || cudaFree(managed));
  CHECK(cudaFreeAsync(ordered, stream) || cudaFreeHost(pinned));
}

void with_handles(bool frees, cudaStream_t stream) {
  cudaArray_t array;
  cudaChannelFormatDesc format = cudaCreateChannelDesc<float4>();
  CHECK(cudaMallocArray(&array, &format, 10, 20));  // array
  if (frees) CHECK(cudaFreeArray(array));

  CUmemGenericAllocationHandle handle;
  CUdeviceptr range;
  CUmemAllocationProp card = {CU_MEM_ALLOCATION_TYPE_PINNED, {}, {CU_MEM_LOCATION_TYPE_DEVICE, 0}};
  CHECK(cuMemCreate(&handle, 2 << 20, &card, 0));  // virtual
  CHECK(cuMemAddressReserve(&range, 2 << 20, 0, 0, 0) || cuMemMap(range, 2 << 20, 0, handle, 0));
  CHECK(cuMemRelease(handle));
  if (frees) CHECK(cuMemUnmap(range, 2 << 20));

  void *scratch, *result;
  cudaGraph_t graph;
  cudaGraphExec_t launchable;
  CHECK(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
  CHECK(cudaMallocAsync(&scratch, 4096, stream) || cudaFreeAsync(scratch, stream));
  CHECK(cudaMallocAsync(&result, 1004, stream));  // graph
  CHECK(cudaStreamEndCapture(stream, &graph) || cudaGraphInstantiate(&launchable, graph));
  CHECK(cudaGraphLaunch(launchable, stream) || cudaStreamSynchronize(stream));
  if (frees) CHECK(cudaFree(result));
}

int main(int, char** given) {
  auto is = [&](const char* name) { return !strcmp(given[1], name); };
  cudaStream_t stream;
  CHECK(cudaStreamCreate(&stream));
  float* block;
  CHECK(cudaMalloc(&block, 64 << 20));  // first
  // Both fail once a kernel that calls malloc or printf has run.
  CHECK(cudaDeviceSetLimit(cudaLimitMallocHeapSize, 16 << 20));
  CHECK(cudaDeviceSetLimit(cudaLimitPrintfFifoSize, 16 << 20));
  CHECK(cudaFree(block));  // its free

  for (bool frees : {true, false}) {
    if (is("pointers") || is("kinds")) with_pointers(frees, stream);
    if (is("kinds")) with_handles(frees, stream);
  }
  for (int i = 0; i < 200 && is("frames"); i++) frame();
  if (is("twice")) printf("%s\n", cudaGetErrorName(cudaFree(block)));
  if (is("stale")) doubled<<<1, 1>>>(block + 4);
  if (is("overrun")) overrun<<<1, 64>>>(10);
  if (is("huge")) return cudaMalloc(&block, 1ull << 40);
  printf("%s\n", cudaGetErrorName(cudaDeviceSynchronize()));
  cudaDeviceReset();
}
