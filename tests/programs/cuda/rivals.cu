// rivals KIND: three streams are busy with one kernel when the launch in the second fails. Only
// the memory that each is given tells them apart. Prints the error, and the seconds until it came.
#include <cooperative_groups.h>

#include <cassert>
#include <chrono>
#include <cstdio>
#include <string>

enum Order { nothing, stray, trap, check };

__global__ void obey(int* orders, int cycles, long far, bool is_cooperative, bool has_cluster) {
  extern __shared__ int room[];
  room[20000] = *orders;
  if (is_cooperative) cooperative_groups::this_grid().sync();
#if __CUDA_ARCH__ >= 900
  if (has_cluster && cooperative_groups::this_cluster().num_blocks() != 2) __trap();
#endif
  for (long long start = clock64(); clock64() - start < cycles;) {
  }
  if (blockIdx.x) return;
  if (room[20000] == stray) orders[far] = 1;
  if (room[20000] == trap) __trap();
  assert(room[20000] != check);
}

int main(int, char** words) {
  std::string kind = words[1];
  constexpr int shared = 96 << 10, long_lasting = 100'000'000;
  int order = kind == "trap" || kind == "twice" ? trap : kind == "check" ? check : stray;
  int *orders[3], major;
  cudaStream_t streams[3];
  cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, 0);
  cudaFuncSetAttribute(obey, cudaFuncAttributeMaxDynamicSharedMemorySize, shared);
  for (int at = 0; at < 3; at++) {
    int its = at == 1 || (at == 2 && kind == "twice") ? order : nothing;
    cudaStreamCreate(&streams[at]);
    if (at == 2 && kind == "pool")
      cudaMallocAsync(&orders[at], 4, 0);
    else
      cudaMalloc(&orders[at], 4);
    cudaMemcpy(orders[at], &its, 4, cudaMemcpyHostToDevice);
  }
  auto launch = [&](int at, cudaLaunchAttribute attribute, int count) {
    bool is_cooperative = count && attribute.id == cudaLaunchAttributeCooperative;
    cudaLaunchConfig_t config = {2, 1, shared, streams[at], &attribute, unsigned(count)};
    cudaLaunchKernelEx(&config, obey, orders[at], at == 1 ? long_lasting / 5 : long_lasting,
                       1l << 38, is_cooperative, count && !is_cooperative);
  };
  cudaLaunchAttribute together = {cudaLaunchAttributeCooperative};
  together.val.cooperative = 1;
  cudaLaunchAttribute pair = {cudaLaunchAttributeClusterDimension};
  pair.val.clusterDim = {2, 1, 1};

  cudaGraph_t graph;
  cudaGraphExec_t replay;
  cudaStreamBeginCapture(streams[2], cudaStreamCaptureModeGlobal);
  launch(2, pair, major >= 9);
  cudaStreamEndCapture(streams[2], &graph);
  cudaGraphInstantiate(&replay, graph);
  cudaDeviceSynchronize();

  auto start = std::chrono::steady_clock::now();
  if (kind == "cooperative")
    launch(0, together, 1);
  else
    launch(0, pair, major >= 9);
  launch(1, {}, 0);  // the culprit
  cudaGraphLaunch(replay, streams[2]);
  int error = cudaDeviceSynchronize();
  std::chrono::duration<double> taken = std::chrono::steady_clock::now() - start;
  printf("%d %f\n", error, taken.count());
}
