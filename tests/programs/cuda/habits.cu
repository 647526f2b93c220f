// habits NAME: less usual things that programs do. Each line of `say` is its launch's number.
#include <cooperative_groups.h>
#include <cuda.h>
#include <unistd.h>

#include <cstdio>
#include <map>
#include <string>

#define MUST(call) \
  if (int error = call) return printf("line %d: %d\n", __LINE__, error);

constexpr long long second = 2'000'000'000;  // about, in cycles

__global__ void say(int number) { printf("%d\n", number); }
__global__ void say_too(int number) { printf("%d\n", number); }
__global__ void paint() { printf("\r\x1b[31mred\xff\x1b[0m\t\b\n"); }
__global__ void stray(int* nowhere) { *nowhere += 1; }  // strays
__global__ void take(size_t size) {
  void* volatile block = malloc(size);
  printf("%s\n", block ? "a block" : "no block");
  free(block);
}
__global__ void keep(void** blocks) { blocks[threadIdx.x] = malloc(64); }
extern "C" __global__ void give(void** blocks) { free(blocks[threadIdx.x]); }
__global__ void spin(long long cycles) {
  for (long long start = clock64(); clock64() - start < cycles;) {
  }
}
__global__ void meet(int* count) {
  if (!threadIdx.x) atomicAdd(count, 1);
  cooperative_groups::this_grid().sync();
  if (!threadIdx.x && !blockIdx.x) printf("%d\n", *count == gridDim.x ? 1 : -1);
}

template <class Kernel>
int capture(cudaGraph_t* graph, cudaStream_t stream, Kernel kernel, int number) {
  MUST(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
  kernel<<<1, 1, 0, stream>>>(number);
  return cudaStreamEndCapture(stream, graph);
}

int graph_updates() {
  cudaStream_t stream;
  cudaGraph_t first, other;
  cudaGraphExec_t replay;
  MUST(cudaStreamCreate(&stream));
  MUST(capture(&first, stream, say, 1));
  MUST(cudaGraphInstantiate(&replay, first));
  MUST(cudaGraphLaunch(replay, stream));

  cudaGraphNode_t node;
  size_t count = 1;
  int number = 2;
  void* arguments[] = {&number};
  cudaKernelNodeParams changed = {(void*)say_too, dim3(1), dim3(1), 0, arguments};
  MUST(cudaGraphGetNodes(first, &node, &count));
  MUST(cudaGraphExecKernelNodeSetParams(replay, node, &changed));
  MUST(cudaGraphLaunch(replay, stream));

  cudaGraphExecUpdateResultInfo result;
  MUST(capture(&other, stream, say, 3));
  MUST(cudaGraphExecUpdate(replay, other, &result));
  MUST(cudaGraphLaunch(replay, stream));
  return cudaDeviceSynchronize();
}

// With as many blocks as fit, so that it would be refused if hostcall took a register more.
int cooperative() {
  int *count, each, processors;
  MUST(cudaMalloc(&count, sizeof *count));
  MUST(cudaMemset(count, 0, sizeof *count));
  MUST(cudaDeviceGetAttribute(&processors, cudaDevAttrMultiProcessorCount, 0));
  MUST(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&each, meet, 256, 0));
  void* arguments[] = {&count};
  MUST(cudaLaunchCooperativeKernel((void*)meet, each * processors, 256, arguments));
  MUST(cudaDeviceSynchronize());
  printf("%d blocks\n", each * processors);
  return cudaFree(count);
}

int green_context() {
  CUdevResource all, part;
  CUdevResourceDesc description;
  CUgreenCtx green;
  CUcontext context;
  CUstream stream;
  unsigned parts = 1;
  MUST(cudaFree(nullptr));
  MUST(cuDeviceGetDevResource(0, &all, CU_DEV_RESOURCE_TYPE_SM));
  MUST(cuDevSmResourceSplitByCount(&part, &parts, &all, nullptr, 0, 16));
  MUST(cuDevResourceGenerateDesc(&description, &part, 1));
  MUST(cuGreenCtxCreate(&green, description, 0, CU_GREEN_CTX_DEFAULT_STREAM));
  MUST(cuGreenCtxStreamCreate(&stream, green, CU_STREAM_NON_BLOCKING, 0));
  say<<<1, 1, 0, stream>>>(1);
  MUST(cudaStreamSynchronize(stream));
  MUST(cuCtxFromGreenCtx(&context, green));
  MUST(cuCtxPushCurrent(context));
  say_too<<<1, 1>>>(2);
  MUST(cuCtxSynchronize());
  MUST(cuCtxPopCurrent(nullptr));
  MUST(cuStreamDestroy(stream));
  MUST(cuGreenCtxDestroy(green));
  say<<<1, 1>>>(3);
  return cudaDeviceSynchronize();
}

int another_contexts_stream() {
  cudaStream_t stream;
  cudaKernel_t kernel;
  CUcontext other;
  MUST(cudaStreamCreate(&stream));
  MUST(cudaGetKernel(&kernel, say));
  MUST(cuCtxCreate(&other, nullptr, 0, 0));
  for (int number = 1; number <= 2; number++) {
    void* arguments[] = {&number};
    MUST(cuLaunchKernel(CUfunction(kernel), 1, 1, 1, 1, 1, 1, 0, stream, arguments, nullptr));
    MUST(cuStreamSynchronize(stream));
    MUST(cuCtxSetCurrent(nullptr));
  }
  return 0;
}

// The first context is innocent, and is the one that hears of the fault.
int fault_in_second_context(long long busy_cycles) {
  CUcontext first, other;
  MUST(cudaFree(nullptr));
  MUST(cuCtxGetCurrent(&first));
  spin<<<1, 1>>>(1);
  MUST(cudaDeviceSynchronize());
  MUST(cuCtxCreate(&other, nullptr, 0, 0));
  int* room;
  MUST(cudaMalloc(&room, sizeof *room));
  stray<<<1, 1>>>(room);  // loading it later would wait for the other context
  MUST(cudaDeviceSynchronize());
  MUST(cuCtxSetCurrent(first));
  if (busy_cycles) spin<<<1, 1>>>(busy_cycles);
  MUST(cuCtxSetCurrent(other));
  stray<<<1, 1>>>(nullptr);
  MUST(cuCtxSetCurrent(first));
  int status = 0;
  for (int turn = 0; turn < 2000 && !(status = cuCtxSynchronize()); turn++) usleep(10'000);
  return printf("%d\n", status), 0;
}

int busy_exit() {
  spin<<<1, 1>>>(100 * second);
  return puts("leaving"), 0;
}

int control_codes() {
  paint<<<1, 1>>>();
  return cudaDeviceSynchronize();
}

int endless_lines() {
  for (int turn = 0; turn < 20'000; turn++) {
    say<<<1, 32>>>(1);
    MUST(cudaDeviceSynchronize());
  }
  return 0;
}

// It prints its pid, and goes on after a line of input.
int pause_then_print_and_allocate() {
  MUST(cudaDeviceSetLimit(cudaLimitMallocHeapSize, 512 << 20));
  take<<<1, 1>>>(8);
  MUST(cudaDeviceSynchronize());
  printf("%d\n", getpid()), fflush(stdout), getchar();
  for (int turn = 0; turn < 100; turn++) {
    say<<<8, 100>>>(turn);
    MUST(cudaDeviceSynchronize());
  }
  take<<<1, 1>>>(200 << 20);
  return cudaDeviceSynchronize();
}

// The handler runs after hostcall's, which comes with the first block. The module that frees is
// this file's again, from the file "program" in the current directory, and has not launched before.
int free_at_exit() {
  static CUfunction frees;
  static void** blocks;
  CUmodule module;
  MUST(cudaFree(nullptr));
  atexit([] {
    void* arguments[] = {&blocks};
    int status = cuLaunchKernel(frees, 1, 1, 1, 64, 1, 1, 0, nullptr, arguments, nullptr);
    printf("%d %d\n", status, cuCtxSynchronize());
  });
  MUST(cudaMalloc(&blocks, 64 * sizeof(void*)));
  MUST(cuModuleLoad(&module, "program"));
  MUST(cuModuleGetFunction(&frees, module, "give"));
  keep<<<1, 64>>>(blocks);
  return cudaDeviceSynchronize();
}

int main(int, char** arguments) {
  std::map<std::string, int (*)()> habits = {
      {"graph_updates", graph_updates},
      {"cooperative", cooperative},
      {"green_context", green_context},
      {"another_contexts_stream", another_contexts_stream},
      {"fault_beside_idle", [] { return fault_in_second_context(0); }},
      {"fault_beside_busy", [] { return fault_in_second_context(5 * second); }},
      {"busy_exit", busy_exit},
      {"free_at_exit", free_at_exit},
      {"control_codes", control_codes},
      {"endless_lines", endless_lines},
      {"pause", pause_then_print_and_allocate},
  };
  return habits.at(arguments[1])();
}
