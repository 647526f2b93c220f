// planted SEED: a random program with one fault, for faults.py. It prints the culprit's number and
// kernel on standard error. The culprit has the kernel, line and shape of earlier launches, which
// makes it the hardest to tell from the others. It needs sm_90.
#include <unistd.h>

#include <cassert>
#include <cstdio>
#include <cstdlib>
#include <random>
#include <vector>

enum Fault { none, store, load, misaligned, shared, trap, instruction, overflow, check, faults };
constexpr int errors[] = {0, 700, 700, 716, 700, 719, 715, 700, 710};  // as plain CUDA gives them

__device__ __noinline__ int descend(int depth, int* p) {
  volatile int frame[64];
  frame[depth & 63] = depth;
  return depth ? descend(depth - 1, p) + frame[*p & 63] : 0;
}

template <int number>
__global__ void step(int* p, int fault, int cycles, long far) {
  __shared__ volatile int few[32];
  asm volatile("griddepcontrol.launch_dependents;");
  for (long long start = clock64(); clock64() - start < cycles;) {
  }
  if (fault == instruction) asm volatile("bar.sync 1, %0;" ::"r"(fault + int(far >> 33)));
  if (blockIdx.x != 1 || threadIdx.x != 5) return;
  if (fault == store) p[far] = number;
  if (fault == load) p[1] = p[far];
  if (fault == misaligned) p[1] = *(int*)((char*)p + fault);
  if (fault == shared) p[1] = few[far >> 20];
  if (fault == trap) __trap();
  if (fault == overflow) p[1] = descend(100000, p);
  assert(fault != check);
}

constexpr void (*kernels[])(int*, int, int, long) = {step<0>, step<1>, step<2>, step<3>, step<4>};
int* memory;

void launch(int kernel, cudaStream_t stream, int fault, int cycles, bool overlaps = false) {
  cudaLaunchAttribute early = {cudaLaunchAttributeProgrammaticStreamSerialization};
  early.val.programmaticStreamSerializationAllowed = 1;
  cudaLaunchConfig_t config = {2, 32, 0, stream, &early, overlaps};
  cudaLaunchKernelEx(&config, kernels[kernel], memory, fault, cycles, 1l << 38);
}

// Of `size` kernels in turn. The last but one has the fault.
cudaGraphExec_t graph_of(int size, int fault, cudaStream_t stream) {
  cudaGraph_t graph;
  cudaGraphExec_t replay;
  cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal);
  for (int at = 0; at < size; at++) launch(at % 5, stream, at == size - 2 ? fault : none, 0);
  if (cudaStreamEndCapture(stream, &graph) || cudaGraphInstantiate(&replay, graph)) exit(2);
  return replay;
}

int main(int, char** words) {
  std::mt19937 random(atoi(words[1]));
  auto below = [&](int count) { return int(random() % count); };
  int fault = 1 + atoi(words[1]) % (faults - 1), size = 2 + below(9), steps = 1 + below(6000);
  bool has_graphs = below(2), in_graph = has_graphs && below(2), never_waits = !below(6);
  std::vector<cudaStream_t> streams(below(2) ? 1 : 2 + below(3));
  cudaEvent_t event;
  if (cudaMalloc(&memory, 1 << 20) || cudaEventCreate(&event)) return 2;
  for (auto& stream : streams) cudaStreamCreate(&stream);
  cudaGraphExec_t healthy = graph_of(size, none, streams[0]);
  cudaGraphExec_t faulty = graph_of(size, fault, streams[0]);

  for (int turn = 0, number = 1; turn < steps + 40; turn++) {
    cudaStream_t stream = streams[below(streams.size())];
    int kernel = below(4), cycles = below(50) ? 0 : below(200000), extra = below(40);
    bool is_culprit = turn == steps, is_replay = is_culprit ? in_graph : has_graphs && !below(10);
    if (extra == 0) cudaMemsetAsync(memory + 1024, 0, 65536, stream);
    if (extra == 4)
      cudaMemcpyAsync(memory + 1024, memory + 65536, 65536, cudaMemcpyDefault, stream);
    if (extra == 1) cudaEventRecord(event, stream);
    if (extra == 2) cudaStreamWaitEvent(stream, event);
    if (extra == 3 && turn < steps && !below(10)) cudaStreamSynchronize(stream);
    bool is_pair = !is_replay && !below(10);  // the second may start before the first has ended
    if (is_pair) launch(4, stream, none, 0), number++;
    if (is_culprit)
      fprintf(stderr, "culprit %d step<%d> with %zu streams%s\n",
              number + (in_graph ? size - 2 : 0), in_graph ? (size - 2) % 5 : kernel,
              streams.size(), in_graph ? ", in a graph" : "");
    if (is_replay)
      cudaGraphLaunch(is_culprit ? faulty : healthy, stream);
    else
      launch(kernel, stream, is_culprit ? fault : none, cycles, is_pair);
    number += is_replay ? size : 1;
  }
  if (never_waits) sleep(5), abort();
  int error = cudaDeviceSynchronize();
  fprintf(stderr, "error %d\n", error);
  return error != errors[fault];
}
