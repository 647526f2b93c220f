// Streams, launches and graphs. A kernel has run when its launch returns, but only the next call
// hears of its fault.
#include <time.h>

#include "fake.h"

struct CUgraphNode_st {
  CUfunction function;
  unsigned blocks, threads;
  std::string script;
};

struct CUgraph_st {
  std::vector<CUgraphNode_st> nodes;
};

struct CUstream_st {
  CUgraph capture = nullptr;
};

API cuStreamCreate(CUstream* stream, unsigned) {
  *stream = new CUstream_st;
  return status();
}
API cuStreamSynchronize(CUstream) { return status(); }
API cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode*) { return CUDA_SUCCESS; }

API cuLaunchKernel(CUfunction function, unsigned blocks, unsigned, unsigned, unsigned threads,
                   unsigned, unsigned, unsigned, CUstream stream, void** arguments, void**) {
  if (status()) return status();
  if (threads > 1024) return CUDA_ERROR_INVALID_VALUE;
  if (function->library) cuKernelGetFunction(&function, CUkernel(function));
  std::string script = arguments ? *static_cast<const char**>(arguments[0]) : "";
  if (stream && stream->capture)
    stream->capture->nodes.push_back({function, blocks, threads, script});
  else
    run(function, blocks, threads, script);
  return CUDA_SUCCESS;
}

API cuLaunchKernelEx(const CUlaunchConfig* c, CUfunction function, void** arguments, void**) {
  return cuLaunchKernel(function, c->gridDimX, 1, 1, c->blockDimX, 1, 1, 0, c->hStream, arguments,
                        nullptr);
}

API cuStreamBeginCapture(CUstream stream, CUstreamCaptureMode) {
  stream->capture = new CUgraph_st;
  return status();
}

API cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus* is) {
  *is = stream->capture ? CU_STREAM_CAPTURE_STATUS_ACTIVE : CU_STREAM_CAPTURE_STATUS_NONE;
  return status();
}

API cuStreamEndCapture(CUstream stream, CUgraph* graph) {
  *graph = stream->capture;
  stream->capture = nullptr;
  return status();
}

API cuGraphGetNodes(CUgraph graph, CUgraphNode* nodes, size_t* count) {
  *count = graph->nodes.size();
  for (size_t at = 0; nodes && at < *count; at++) nodes[at] = &graph->nodes[at];
  return CUDA_SUCCESS;
}

API cuGraphNodeGetType(CUgraphNode, CUgraphNodeType* type) {
  *type = CU_GRAPH_NODE_TYPE_KERNEL;
  return CUDA_SUCCESS;
}

API cuGraphKernelNodeGetParams(CUgraphNode node, CUDA_KERNEL_NODE_PARAMS* parameters) {
  *parameters = {node->function, node->blocks, 1, 1, node->threads, 1, 1};
  return CUDA_SUCCESS;
}

API cuGraphInstantiateWithFlags(CUgraphExec* launchable, CUgraph graph, unsigned long long) {
  *launchable = CUgraphExec(new CUgraph_st(*graph));
  return status();
}

API cuGraphLaunch(CUgraphExec launchable, CUstream) {
  if (status()) return status();
  for (auto& node : CUgraph(launchable)->nodes)
    if (!status()) run(node.function, node.blocks, node.threads, node.script);
  return CUDA_SUCCESS;
}
