// The hooks for graphs and their capture.
#include "hooks/hooked.h"
#include "launches/launching.h"
#include "memory/graph_pools.h"

namespace hostcall {
namespace {

constexpr size_t most_captured = 1 << 18;  // kernels of graphs that are never instantiated
constinit std::atomic<bool> has_memory_nodes = false;  // in any graph so far

// A node can name a context of its own. A program that gives a function need not set that field.
std::shared_ptr<GraphKernel> described(CUgraphNode node, const CUDA_KERNEL_NODE_PARAMS& p,
                                       bool is_drivers) {
  void* function = p.func ? static_cast<void*>(p.func) : p.kern;
  Shape shape{{p.gridDimX, p.gridDimY, p.gridDimZ}, {p.blockDimX, p.blockDimY, p.blockDimZ}};
  InContext in(p.func && !is_drivers ? nullptr : p.ctx);
  ContextKey key = current_context();
  Lock lock(process().mutex);
  WatchedContext* context = function ? process().ready_to_launch(lock, key) : nullptr;
  auto kernel = process().kernel(lock, context, key, nullptr, function);
  auto captured = process().captured_at.extract(node);
  auto made = std::make_shared<GraphKernel>(
      GraphKernel{node, kernel ? *kernel : Kernel{}, shape, p.sharedMemBytes,
                  captured ? captured.mapped() : time_of_work()});
  made->grouping = Grouping::of(node);
  GivenArguments given{p.kernelParams, p.extra};
  made->arguments.resize(made->kernel.size_of(given));
  made->kernel.copy_arguments(given, made->arguments);
  return made;
}

// It may run kernels, so no other is the only one.
std::shared_ptr<GraphKernel> unknown(CUgraphNode node) {
  return std::make_shared<GraphKernel>(GraphKernel{node});
}

std::vector<CUgraph> bodies_of(CUgraphNode node) {
  std::lock_guard lock(process().mutex);
  return process().conditional_bodies[node];
}

// A node whose memory is not known may use any.
void add_copied(CUgraphNode node, CUgraphNodeType type, std::vector<AddressRange>& ranges) {
  CUDA_MEMSET_NODE_PARAMS set;
  CUDA_MEMCPY3D copy;
  if (type == CU_GRAPH_NODE_TYPE_MEMSET && !DRIVER(cuGraphMemsetNodeGetParams)(node, &set)) {
    ranges.push_back(
        {set.dst, set.dst + (set.height - 1) * set.pitch + set.width * set.elementSize});
  } else if (type == CU_GRAPH_NODE_TYPE_MEMCPY &&
             !DRIVER(cuGraphMemcpyNodeGetParams)(node, &copy)) {
    auto add = [&](CUmemorytype kind, const void* host, u64 device, u64 x, u64 y, u64 z, u64 pitch,
                   u64 height) {
      u64 start = kind == CU_MEMORYTYPE_HOST ? u64(host) : device;
      u64 rows = (z + copy.Depth - 1) * height + y + copy.Height - 1;
      ranges.push_back(kind == CU_MEMORYTYPE_ARRAY
                           ? AddressRange{}
                           : AddressRange{start, start + rows * pitch + x + copy.WidthInBytes});
    };
    add(copy.srcMemoryType, copy.srcHost, copy.srcDevice, copy.srcXInBytes, copy.srcY, copy.srcZ,
        copy.srcPitch, copy.srcHeight);
    add(copy.dstMemoryType, copy.dstHost, copy.dstDevice, copy.dstXInBytes, copy.dstY, copy.dstZ,
        copy.dstPitch, copy.dstHeight);
  } else if (type == CU_GRAPH_NODE_TYPE_MEMSET || type == CU_GRAPH_NODE_TYPE_MEMCPY ||
             type == CU_GRAPH_NODE_TYPE_BATCH_MEM_OP) {
    ranges.emplace_back();
  }
}

void gather_nodes(CUgraph graph, Graph& kept) {
  GraphKernels& kernels = kept.nodes;
  size_t count = 0;
  if (DRIVER(cuGraphGetNodes)(graph, nullptr, &count) || !count) return;
  std::vector<CUgraphNode> nodes(count);
  if (DRIVER(cuGraphGetNodes)(graph, nodes.data(), &count)) return;
  for (CUgraphNode node : nodes) {
    CUgraphNodeType type;
    CUgraph child;
    CUDA_KERNEL_NODE_PARAMS parameters{};
    if (DRIVER(cuGraphNodeGetType)(node, &type)) {
      kernels.push_back(unknown(node));
    } else if (type == CU_GRAPH_NODE_TYPE_KERNEL) {
      DRIVER(cuGraphKernelNodeGetParams)(node, &parameters);
      kernels.push_back(described(node, parameters, true));
    } else if (type == CU_GRAPH_NODE_TYPE_GRAPH) {
      if (!DRIVER(cuGraphChildGraphNodeGetGraph)(node, &child)) gather_nodes(child, kept);
    } else if (type == CU_GRAPH_NODE_TYPE_CONDITIONAL) {
      auto bodies = bodies_of(node);
      if (bodies.empty()) kernels.push_back(unknown(node));
      for (CUgraph body : bodies) gather_nodes(body, kept);
    } else if (type == CU_GRAPH_NODE_TYPE_MEM_ALLOC) {
      if (CUDA_MEM_ALLOC_NODE_PARAMS block; !DRIVER(cuGraphMemAllocNodeGetParams)(node, &block))
        kept.memory.push_back({block.dptr, block.bytesize});
    } else if (type == CU_GRAPH_NODE_TYPE_MEM_FREE) {
      if (CUdeviceptr address; !DRIVER(cuGraphMemFreeNodeGetParams)(node, &address))
        kept.memory.push_back({address, 0});
    } else {
      add_copied(node, type, kept.copied);
    }
  }
}

void remember(CUgraphExec launchable, CUgraph graph) {
  Process& state = process();
  Lock lock(state.mutex);
  state.graphs.erase(launchable);
  lock.unlock();
  Graph kept;
  gather_nodes(graph, kept);
  if (!kept.memory.empty()) has_memory_nodes = true;
  lock.lock();
  kept.id = ++state.graphs_made;
  state.graphs[launchable] = std::move(kept);
}

// If the node is not one that we know, no kernel of the graph is known any longer.
void change_node(CUgraphExec launchable, CUgraphNode node, const CUDA_KERNEL_NODE_PARAMS* now) {
  auto changed = now ? described(node, *now, false) : nullptr;
  std::lock_guard lock(process().mutex);
  auto found = process().graphs.find(launchable);
  if (found == process().graphs.end()) return;
  GraphKernels& nodes = found->second.nodes;
  auto its = std::ranges::find(nodes, node, &GraphKernel::node);
  if (its != nodes.end() && now)
    *its = changed;
  else
    for (auto& each : nodes) each = unknown(each->node);
  found->second.context_id = 0;
}

// The driver does not tell what a launchable graph's nodes have become, so it may now copy
// anywhere.
void change_copies(CUgraphExec launchable) {
  std::lock_guard lock(process().mutex);
  if (auto found = process().graphs.find(launchable); found != process().graphs.end()) {
    found->second.copied = {AddressRange{}};
    found->second.context_id = 0;
  }
}

// Only this call shows the bodies of a conditional node.
int add_node_with(Call& call, u64 given) {
  auto* parameters = reinterpret_cast<const CUgraphNodeParams*>(given);
  int status = call.pass_on();
  if (!status && parameters->type == CU_GRAPH_NODE_TYPE_MEM_ALLOC)
    plan_node({parameters->alloc.dptr, parameters->alloc.bytesize}, current_context());
  if (status || parameters->type != CU_GRAPH_NODE_TYPE_CONDITIONAL) return status;
  CUgraphNode node = *reinterpret_cast<CUgraphNode*>(call.words[0]);
  CUgraph* bodies = parameters->conditional.phGraph_out;
  std::lock_guard lock(process().mutex);
  process().conditional_bodies[node].assign(bodies, bodies + parameters->conditional.size);
  return status;
}

// The job begins now, so that none of its setting up falls into the capture.
int begin_any_capture(Call& call, bool is_for_graphics) {
  Process& state = process();
  StreamPlace place = place_of(CUstream(call.words[0]), call.per_thread);
  Lock lock(state.mutex);
  state.ready_to_launch(lock, place.context);
  lock.unlock();
  note_capture();
  state.open_captures++;
  int status = call.pass_on();
  lock.lock();
  if (status || !state.captures.emplace(place.context.id, place.id).second) state.open_captures--;
  if (status) return status;
  if (is_for_graphics) {
    state.graphics_captures.insert(place.id);
    // Nothing tells when those launches run.
    if (WatchedContext* context = state.find(place.context); context && context->log)
      context->log->memory().flags |= LogMemory::lacks_work;
  }
  return CUDA_SUCCESS;
}

}  // namespace

[[gnu::noinline]] Graph* prepared(CUgraphExec launchable, const WatchedContext& context) {
  auto found = process().graphs.find(launchable);
  if (found == process().graphs.end()) return nullptr;
  Graph& graph = found->second;
  if (std::exchange(graph.context_id, context.key.id) == context.key.id) return &graph;
  graph.as_launched = std::make_shared<Replayed>(Replayed{graph.nodes, graph.copied});
  graph.list = {};
  graph.grids.clear();
  graph.writers.clear();
  std::set<std::string_view> writers;
  for (auto& node : graph.nodes) {
    node->kernel.written = {};
    if (node->kernel.writes_records && writers.insert(node->kernel.name).second)
      graph.writers.push_back(graph.grids.size());
    graph.grids.push_back({&node->kernel, node->shape});
  }
  return &graph;
}

// Its pointers mean the blocks of this moment, and a temporary is gone by the capture's end.
[[gnu::noinline]] void note_captured_launch(CUstream stream) {
  CUstreamCaptureStatus status;
  const CUgraphNode* last = nullptr;
  const CUgraphEdgeData* edges;
  size_t count = 0;
  if (DRIVER(cuStreamGetCaptureInfo)(stream, &status, nullptr, nullptr, &last, &edges, &count) ||
      count != 1)
    return;
  std::lock_guard lock(process().mutex);
  if (process().captured_at.size() == most_captured) process().captured_at.clear();
  process().captured_at[*last] = time_of_work();
}

int hooks::launch_graph(Call& call) {
  auto [launchable, stream] = ARGUMENTS(call, cuGraphLaunch);
  int status = log_and_launch(call, {stream, launchable});
  std::vector<MemoryNode> memory;
  if (!status && has_memory_nodes && !is_capturing(stream, call.per_thread)) {
    std::lock_guard lock(process().mutex);
    if (auto found = process().graphs.find(launchable); found != process().graphs.end())
      memory = found->second.memory;
  }
  if (!memory.empty()) track_replay(memory, place_of(stream, call.per_thread).context);
  return status;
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
  if (!status) change_node(launchable, node, parameters);
  return status;
}

int hooks::update_any_node(Call& call) {
  auto [launchable, node, parameters] = ARGUMENTS(call, cuGraphExecNodeSetParams);
  int status = call.pass_on();
  if (status) return status;
  switch (parameters->type) {
    case CU_GRAPH_NODE_TYPE_KERNEL:  // its form begins as the older
      change_node(launchable, node,
                  reinterpret_cast<CUDA_KERNEL_NODE_PARAMS*>(&parameters->kernel));
      break;
    case CU_GRAPH_NODE_TYPE_GRAPH: change_node(launchable, node, nullptr); [[fallthrough]];
    case CU_GRAPH_NODE_TYPE_MEMCPY:
    case CU_GRAPH_NODE_TYPE_MEMSET: change_copies(launchable); break;
    default: break;
  }
  return status;
}

int hooks::update_copy(Call& call) {
  int status = call.pass_on();
  if (!status) change_copies(CUgraphExec(call.words[0]));
  return status;
}

int hooks::update_child(Call& call) {
  auto [launchable, node, _] = ARGUMENTS(call, cuGraphExecChildGraphNodeSetParams);
  int status = call.pass_on();
  if (!status) change_node(launchable, node, nullptr), change_copies(launchable);
  return status;
}

int hooks::add_node(Call& call) { return add_node_with(call, call.words[5]); }
int hooks::add_node_without_edges(Call& call) { return add_node_with(call, call.words[4]); }

int hooks::destroy_graph(Call& call) {
  {
    std::lock_guard lock(process().mutex);
    process().graphs.erase(std::get<0>(ARGUMENTS(call, cuGraphExecDestroy)));
  }
  return call.pass_on();
}

int hooks::begin_capture(Call& call) { return begin_any_capture(call, false); }
int hooks::begin_graphics_capture(Call& call) { return begin_any_capture(call, true); }

int hooks::end_capture(Call& call) {
  StreamPlace place = place_of(CUstream(call.words[0]), call.per_thread);
  int status = call.pass_on();
  if (status == CUDA_ERROR_STREAM_CAPTURE_WRONG_THREAD) return status;
  std::lock_guard lock(process().mutex);
  process().open_captures -= process().captures.erase({place.context.id, place.id});
  process().graphics_captures.erase(place.id);
  return status;
}

}  // namespace hostcall
