// The hooks for graphs and their capture.
#include "hooks/hooked.h"
#include "launches/launching.h"

namespace hostcall {
namespace {

// A node can name a context of its own.
GraphKernel described(CUgraphNode node, const CUDA_KERNEL_NODE_PARAMS& p) {
  void* function = p.func ? static_cast<void*>(p.func) : p.kern;
  Shape shape{{p.gridDimX, p.gridDimY, p.gridDimZ}, {p.blockDimX, p.blockDimY, p.blockDimZ}};
  InContext in(p.ctx);
  ContextKey key = current_context();
  Lock lock(process().mutex);
  WatchedContext* context = function ? process().ready_to_launch(lock, key) : nullptr;
  auto kernel = process().kernel(lock, context, key, nullptr, function);
  return {node, kernel ? *kernel : Kernel{}, shape};
}

std::vector<CUgraph> bodies_of(CUgraphNode node) {
  std::lock_guard lock(process().mutex);
  return process().conditional_bodies[node];
}

void gather_nodes(CUgraph graph, Graph& kept) {
  std::vector<GraphKernel>& kernels = kept.nodes;
  size_t count = 0;
  if (DRIVER(cuGraphGetNodes)(graph, nullptr, &count) || !count) return;
  std::vector<CUgraphNode> nodes(count);
  if (DRIVER(cuGraphGetNodes)(graph, nodes.data(), &count)) return;
  for (CUgraphNode node : nodes) {
    CUgraphNodeType type;
    CUgraph child;
    CUDA_KERNEL_NODE_PARAMS parameters{};
    if (DRIVER(cuGraphNodeGetType)(node, &type)) {
      kernels.push_back({node, {}, {}});  // it may run kernels, so no other is the only one
    } else if (type == CU_GRAPH_NODE_TYPE_KERNEL) {
      DRIVER(cuGraphKernelNodeGetParams)(node, &parameters);
      kernels.push_back(described(node, parameters));
    } else if (type == CU_GRAPH_NODE_TYPE_GRAPH) {
      if (!DRIVER(cuGraphChildGraphNodeGetGraph)(node, &child)) gather_nodes(child, kept);
    } else if (type == CU_GRAPH_NODE_TYPE_CONDITIONAL) {
      auto bodies = bodies_of(node);
      if (bodies.empty()) kernels.push_back({node, {}, {}});
      for (CUgraph body : bodies) gather_nodes(body, kept);
    } else if (type == CU_GRAPH_NODE_TYPE_MEM_ALLOC) {
      if (CUDA_MEM_ALLOC_NODE_PARAMS block; !DRIVER(cuGraphMemAllocNodeGetParams)(node, &block))
        kept.memory.push_back({block.dptr, block.bytesize});
    } else if (type == CU_GRAPH_NODE_TYPE_MEM_FREE) {
      if (CUdeviceptr address; !DRIVER(cuGraphMemFreeNodeGetParams)(node, &address))
        kept.memory.push_back({address, 0});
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
  lock.lock();
  kept.id = ++state.graphs_made;
  state.graphs[launchable] = std::move(kept);
}

// If the node is not one that we know, no kernel of the graph is known any longer.
void change_node(CUgraphExec launchable, CUgraphNode node, const CUDA_KERNEL_NODE_PARAMS* now) {
  GraphKernel changed = now ? described(node, *now) : GraphKernel{};
  std::lock_guard lock(process().mutex);
  auto found = process().graphs.find(launchable);
  if (found == process().graphs.end()) return;
  std::vector<GraphKernel>& nodes = found->second.nodes;
  if (auto its = std::ranges::find(nodes, node, &GraphKernel::node); its != nodes.end() && now)
    *its = changed;
  else
    for (GraphKernel& each : nodes) each.kernel.name.clear();
  found->second.context_id = 0;
}

// For the log of a context that has not launched it as it is now.
void prepare(Graph& graph, const WatchedContext& context) {
  graph.context_id = context.key.id;
  graph.list = {};
  graph.grids.clear();
  graph.writers.clear();
  graph.is_always_certain = graph.nodes.size() >= most_candidates;  // that hides a mark's cost
  std::set<std::string_view> writers;
  for (GraphKernel& node : graph.nodes) {
    node.kernel.written = {};
    if (node.kernel.writes_records && writers.insert(node.kernel.name).second)
      graph.writers.push_back(graph.grids.size());
    graph.is_always_certain |= node.kernel.is_collective;
    graph.grids.push_back({&node.kernel, node.shape});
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
  state.has_captured = true;
  std::lock_guard no_query(state.querying);
  if (int status = call.pass_on()) return status;
  lock.lock();
  state.captures[place.id] = place.context.id;
  if (is_for_graphics) {
    state.graphics_captures.insert(place.id);
    // Nothing tells when those launches run.
    if (WatchedContext* context = state.find(place.context); context && context->log)
      context->log->memory().flags |= LogMemory::lacks_work;
  }
  return CUDA_SUCCESS;
}

}  // namespace

int hooks::launch_graph(Call& call) {
  auto [launchable, stream] = ARGUMENTS(call, cuGraphLaunch);
  std::vector<MemoryNode> memory;
  int status =
      log_and_launch(call, stream, nullptr, [&, launchable = launchable](WatchedContext& context) {
        auto found = process().graphs.find(launchable);
        if (found == process().graphs.end()) return Work{};
        memory = found->second.memory;
        if (found->second.nodes.empty()) return Work{};
        if (found->second.context_id != context.key.id) prepare(found->second, context);
        return Work{.graph = &found->second};
      });
  if (!status && !memory.empty()) track_replay(memory, place_of(stream, call.per_thread).context);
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
  if (!status && parameters->type == CU_GRAPH_NODE_TYPE_KERNEL)  // its form begins as the older
    change_node(launchable, node, reinterpret_cast<CUDA_KERNEL_NODE_PARAMS*>(&parameters->kernel));
  if (!status && parameters->type == CU_GRAPH_NODE_TYPE_GRAPH)
    change_node(launchable, node, nullptr);
  return status;
}

int hooks::update_child(Call& call) {
  auto [launchable, node, _] = ARGUMENTS(call, cuGraphExecChildGraphNodeSetParams);
  int status = call.pass_on();
  if (!status) change_node(launchable, node, nullptr);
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
  u64 stream = place_of(CUstream(call.words[0]), call.per_thread).id;
  int status = call.pass_on();
  if (status == CUDA_ERROR_STREAM_CAPTURE_WRONG_THREAD) return status;
  std::lock_guard lock(process().mutex);
  process().captures.erase(stream);
  process().graphics_captures.erase(stream);
  return status;
}

}  // namespace hostcall
