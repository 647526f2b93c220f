// The hooks for launches and graphs.
#include <algorithm>

#include "hooked.h"
#include "process.h"

namespace hostcall {
namespace {

bool is_capturing(CUstream stream, bool per_thread) {
  if (!process().has_captured) return false;
  if (stream == CU_STREAM_LEGACY || (!stream && !per_thread)) return false;
  CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE;
  DRIVER(cuStreamIsCapturing)(stream ? stream : CU_STREAM_PER_THREAD, &status);
  return status != CU_STREAM_CAPTURE_STATUS_NONE;
}

// Passes on a launch. `each(context, add)` connects its kernels and gives each to `add`. They are
// logged first, since the call may never return.
template <class Each>
int log_and_launch(Call& call, CUstream stream, Each each) {
  Process& state = process();
  bool runs = !is_capturing(stream, call.per_thread);
  std::unique_lock lock(state.mutex);
  WatchedContext* context = state.current();
  if (!context || !context->header || !context->log) {  // it has no job, or has failed
    lock.unlock();
    return hooks::may_fail(call);
  }
  LaunchLog& log = *context->log;
  CUcontext handle = context->handle;
  u64 id = context->id, first = log.records(), before = log.launches(), time = LaunchLog::now();
  Stack stack;
  each(*context, [&](Kernel& kernel, const Shape& shape) {
    if (runs) log.add_launch(kernel, shape, stream_id(stream, call.per_thread), time, stack);
  });
  u64 end = log.records();
  context->under_way.push_back(before);
  lock.unlock();

  int status = call.pass_on();

  lock.lock();
  if (auto found = state.contexts.find(handle);
      found != state.contexts.end() && found->second.id == id) {
    auto& under_way = found->second.under_way;
    if (auto ours = std::ranges::find(under_way, before); ours != under_way.end())
      under_way.erase(ours);
    if (status && !is_fault(status) && found->second.log)
      found->second.log->set_refused(first, end);
  }
  lock.unlock();
  if (is_fault(status)) state.follow(true);
  return status;
}

int launch_one(Call& call, void* function, const Shape& shape, CUstream stream) {
  if (!function) return call.pass_on();
  return log_and_launch(call, stream, [&](WatchedContext& context, auto add) {
    add(process().kernel(context, function), shape);
  });
}

GraphKernel described(WatchedContext& context, CUgraphNode node, const CUDA_KERNEL_NODE_PARAMS& p) {
  void* function = p.func ? static_cast<void*>(p.func) : p.kern;
  Shape shape{{p.gridDimX, p.gridDimY, p.gridDimZ}, {p.blockDimX, p.blockDimY, p.blockDimZ}};
  return {node, function ? process().kernel(context, function).name : "", shape};
}

// Those in the body of a conditional node are left out, since the driver does not show them.
void gather_kernels(WatchedContext& context, CUgraph graph, std::vector<GraphKernel>& kernels) {
  size_t count = 0;
  if (DRIVER(cuGraphGetNodes)(graph, nullptr, &count) || !count) return;
  std::vector<CUgraphNode> nodes(count);
  if (DRIVER(cuGraphGetNodes)(graph, nodes.data(), &count)) return;
  for (CUgraphNode node : nodes) {
    CUgraphNodeType type;
    CUgraph child;
    CUDA_KERNEL_NODE_PARAMS parameters{};
    if (DRIVER(cuGraphNodeGetType)(node, &type)) continue;
    if (type == CU_GRAPH_NODE_TYPE_KERNEL && !DRIVER(cuGraphKernelNodeGetParams)(node, &parameters))
      kernels.push_back(described(context, node, parameters));
    if (type == CU_GRAPH_NODE_TYPE_GRAPH && !DRIVER(cuGraphChildGraphNodeGetGraph)(node, &child))
      gather_kernels(context, child, kernels);
  }
}

void remember(CUgraphExec launchable, CUgraph graph) {
  Process& state = process();
  std::lock_guard lock(state.mutex);
  Graph& kept = state.graphs[launchable] = {};
  if (WatchedContext* context = state.current()) gather_kernels(*context, graph, kept.nodes);
}

}  // namespace

int hooks::launch(Call& call) {
  auto [function, gx, gy, gz, bx, by, bz, shared, stream, _] =
      ARGUMENTS(call, cuLaunchCooperativeKernel);
  return launch_one(call, function, {{gx, gy, gz}, {bx, by, bz}}, stream);
}

int hooks::launch_configured(Call& call) {
  auto [c, function, arguments, extra] = ARGUMENTS(call, cuLaunchKernelEx);
  if (!c) return call.pass_on();
  Shape shape{{c->gridDimX, c->gridDimY, c->gridDimZ}, {c->blockDimX, c->blockDimY, c->blockDimZ}};
  return launch_one(call, function, shape, c->hStream);
}

int hooks::launch_graph(Call& call) {
  CUgraphExec launchable = std::get<0>(ARGUMENTS(call, cuGraphLaunch));
  CUstream stream = std::get<1>(ARGUMENTS(call, cuGraphLaunch));
  return log_and_launch(call, stream, [&](WatchedContext& context, auto add) {
    auto found = process().graphs.find(launchable);
    if (found == process().graphs.end()) return;
    Graph& graph = found->second;
    if (std::exchange(graph.context_id, context.id) != context.id || graph.kernels.empty()) {
      graph.kernels.clear();
      for (const GraphKernel& node : graph.nodes) graph.kernels.push_back({node.name});
    }
    for (size_t at = 0; at < graph.nodes.size(); at++)
      add(graph.kernels[at], graph.nodes[at].shape);
  });
}

// Every form of these two begins with the same arguments.
int hooks::instantiate(Call& call) {
  auto [launchable, graph, _] = ARGUMENTS(call, cuGraphInstantiateWithFlags);
  int status = call.pass_on();
  if (!status) remember(*launchable, graph);
  return status;
}

int hooks::update_graph(Call& call) {
  auto [launchable, graph, _] = ARGUMENTS(call, cuGraphExecUpdate);
  int status = call.pass_on();
  if (!status) remember(launchable, graph);
  return status;
}

int hooks::update_node(Call& call) {
  auto [launchable, node, parameters] = ARGUMENTS(call, cuGraphExecKernelNodeSetParams);
  int status = call.pass_on();
  Process& state = process();
  std::lock_guard lock(state.mutex);
  auto found = state.graphs.find(launchable);
  WatchedContext* context = status || found == state.graphs.end() ? nullptr : state.current();
  if (!context) return status;
  for (GraphKernel& kernel : found->second.nodes)
    if (kernel.node == node) kernel = described(*context, node, *parameters);
  found->second.kernels.clear();
  return status;
}

int hooks::destroy_graph(Call& call) {
  {
    std::lock_guard lock(process().mutex);
    process().graphs.erase(std::get<0>(ARGUMENTS(call, cuGraphExecDestroy)));
  }
  return call.pass_on();
}

// The job begins now, so that none of its setting up falls into the capture.
int hooks::begin_capture(Call& call) {
  {
    std::lock_guard lock(process().mutex);
    process().current();
    process().has_captured = true;
  }
  return call.pass_on();
}

}  // namespace hostcall
