// Each line ends in the number of the launch that prints it.
#include <cuda.h>

#include <cstdio>

__global__ void say(int* number, int step) { printf("%d\n", *number += step); }
__global__ void quiet(int*) {}
__global__ void in_body(cudaGraphConditionalHandle) {}

#define MUST(call) \
  if (int error = call) return printf("line %d: %d\n", __LINE__, error);

int main() {
  int* number;
  cudaStream_t stream;
  cudaGraph_t graph;
  cudaGraphExec_t replay;
  MUST(cudaMalloc(&number, 1 << 20));
  MUST(cudaStreamCreate(&stream));
  MUST(cudaMemsetAsync(number, 0, 1 << 20, stream));
  say<<<1, 1, 0, stream>>>(number, 1);
  MUST(cudaMemcpyAsync(number + 1024, number + 65536, 65536, cudaMemcpyDeviceToDevice, stream));
  say<<<1, 1, 0, stream>>>(number, 1);

  MUST(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
  quiet<<<1, 1, 0, stream>>>(number);
  say<<<1, 1, 0, stream>>>(number, 2);
  MUST(cudaStreamEndCapture(stream, &graph));
  MUST(cudaGraphInstantiate(&replay, graph));
  for (int turn = 0; turn < 20; turn++) MUST(cudaGraphLaunch(replay, stream));
  say<<<1, 1, 0, stream>>>(number, 1);

  cudaGraphNodeParams condition = {cudaGraphNodeTypeConditional};
  cudaGraphNode_t node;
  MUST(cudaGraphCreate(&graph, 0));
  MUST(cudaGraphConditionalHandleCreate(&condition.conditional.handle, graph, 1,
                                        cudaGraphCondAssignDefault));
  condition.conditional.size = 1;
  MUST(cudaGraphAddNode(&node, graph, nullptr, nullptr, 0, &condition));
  MUST(cudaStreamBeginCaptureToGraph(stream, condition.conditional.phGraph_out[0], nullptr, nullptr,
                                     0, cudaStreamCaptureModeGlobal));
  in_body<<<1, 1, 0, stream>>>(condition.conditional.handle);
  MUST(cudaStreamEndCapture(stream, nullptr));
  MUST(cudaGraphInstantiate(&replay, graph));
  MUST(cudaGraphLaunch(replay, stream));

  cudaFunction_t function;
  MUST(cudaGetFuncBySymbol(&function, (void*)quiet));
  MUST(cuFuncSetBlockShape(function, 3, 1, 1));
  MUST(cuParamSetSize(function, 8));
  MUST(cuLaunchGrid(function, 2, 1));
  return cudaDeviceSynchronize();
}
