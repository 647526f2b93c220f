// `new` in one kernel and `delete` in another, a graph, and a reset.
#include <cstdio>

struct Node {
  int value;
  __device__ virtual ~Node() {}
  __device__ virtual void show() { printf("node %d\n", value); }
};

__global__ void make(Node** nodes) {
  int at = blockIdx.x * blockDim.x + threadIdx.x;
  nodes[at] = new Node;
  nodes[at]->value = at;
}

__global__ void use(Node** nodes, int kept) {
  int at = blockIdx.x * blockDim.x + threadIdx.x;
  if (at % 1000 == 0) nodes[at]->show();
  if (at >= kept) delete nodes[at];
}

__global__ void again(int n) { printf("again %d\n", n); }

int main(int count, char**) {
  Node** nodes;
  cudaMalloc(&nodes, 4096 * sizeof *nodes);
  make<<<4, 1024>>>(nodes);
  use<<<4, 1024>>>(nodes, count - 1);
  printf("after use: %d\n", cudaDeviceSynchronize());

  cudaStream_t stream;
  cudaGraph_t graph;
  cudaGraphExec_t replay;
  cudaStreamCreate(&stream);
  cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal);
  again<<<1, 1, 0, stream>>>(1);
  cudaStreamEndCapture(stream, &graph);
  cudaGraphInstantiate(&replay, graph, 0);
  for (int i = 0; i < 2; i++) cudaGraphLaunch(replay, stream);
  printf("after the graph: %d\n", cudaStreamSynchronize(stream));

  cudaDeviceReset();
  again<<<1, 1>>>(2);
  printf("after the reset: %d\n", cudaDeviceSynchronize());
  return cudaGetLastError();
}
