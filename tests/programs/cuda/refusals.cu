// Calls that the driver refuses. The argument chooses which.
#include <sys/wait.h>
#include <unistd.h>

#include <cstdio>
#include <string>

__global__ void plain(float* p) { *p = 1; }
__global__ void __launch_bounds__(128) bounded(float* p) { *p = 2; }

__global__ void heavy(float* p, int rounds) {
  float a[100];
#pragma unroll
  for (int i = 0; i < 100; i++) a[i] = p[i];
#pragma unroll 1
  for (int round = 0; round < rounds; round++)
#pragma unroll
    for (int i = 0; i < 100; i++) a[i] = a[i] * a[(i + 1) % 100] + round;
#pragma unroll
  for (int i = 0; i < 100; i++) p[i] = a[i];
}

void in_clusters(float* p) {
  cudaLaunchAttribute cluster{cudaLaunchAttributeClusterDimension};
  cluster.val.clusterDim = {16, 1, 1};
  cudaLaunchConfig_t config{32, 32, 0, nullptr, &cluster, 1};
  cudaLaunchKernelEx(&config, plain, p);  // large cluster
  cluster.val.clusterDim.x = 3;
  cudaLaunchKernelEx(&config, plain, p);  // uneven cluster
}

void launch_wrongly(float* p) {
  plain<<<dim3(1, 1 << 17), 32>>>(p);  // grid
  plain<<<0, 32>>>(p);                 // empty
  plain<<<1, dim3(64, 32)>>>(p);       // block
  bounded<<<1, 256>>>(p);              // bounds
  heavy<<<1, 1024>>>(p, 1);            // registers
  plain<<<1, 32, 1 << 16>>>(p);        // opt-in
  plain<<<1, 32, 300000>>>(p);         // shared
  void* arguments[] = {&p};
  cudaLaunchCooperativeKernel((void*)plain, 50000, 32, arguments);  // cooperative
  in_clusters(p);
  cudaStream_t stream;
  cudaGraph_t graph;
  cudaStreamCreate(&stream);
  cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal);
  plain<<<dim3(1, 1, 70000), 32, 0, stream>>>(p);  // captured
  cudaStreamEndCapture(stream, &graph);
}

int main(int, char** arguments) {
  std::string wanted = arguments[1];
  int count;
  cudaGetDeviceCount(&count);  // starts
  if (wanted == "fork" && fork()) return wait(nullptr), 0;
  float* p = nullptr;
  cudaMalloc(&p, 400);  // allocates
  plain<<<1, 32>>>(p);  // first
  if (wanted == "launches") launch_wrongly(p);
  if (wanted == "memset" && cudaMemset(p, 0, size_t(1) << 40)) return 1;  // memset
  static float on_host[1 << 20];
  if (wanted == "long") return cudaMemcpy(on_host, p, sizeof on_host, cudaMemcpyDeviceToHost);
  if (wanted == "probes") {
    cudaPointerAttributes attributes;
    cudaPointerGetAttributes(&attributes, &count);
    cudaDeviceEnablePeerAccess(0, 0);
    plain<<<1, 32>>>(p);
    return 3;
  }
  std::puts(cudaGetErrorName(cudaDeviceSynchronize()));
}
