// All that the stand-in knows of this process: its contexts, their kernels, and its graphs.
#pragma once

#include <hostcall/nvcc/unit.h>

#include <functional>
#include <map>
#include <set>

#include "companion.h"
#include "driver.h"
#include "launch_log.h"

namespace hostcall {

// A CUDA context that has launched, and its job in the companion.
struct WatchedContext {
  CUcontext handle;
  u64 id;  // a handle is used again after a reset
  CUdevice device;

  // The job's segment, while kernels may still write to it, and `activity` when last followed.
  const Header* header = nullptr;
  u32 shift = 0;
  u64 activity = 0;

  std::optional<LaunchLog> log;
  std::vector<u64> under_way;  // for each call that is launching now, the launches before it
  std::unordered_map<void*, Kernel> kernels;  // by CUfunction or CUkernel
  std::set<const HostcallUnit*> units;        // that are connected
  u64 units_version = 0;

  // The driver has all launches up to this one.
  u64 launches_passed_on() const { return under_way.empty() ? log->launches() : under_way.front(); }
};

// A kernel in a graph.
struct GraphKernel {
  CUgraphNode node;
  std::string name;
  Shape shape;
};

// A graph that can be launched.
struct Graph {
  std::vector<GraphKernel> nodes;
  std::vector<Kernel> kernels;  // of the nodes, in the log of the context that last launched it
  u64 context_id = 0;
};

// It is never destroyed, since the program's own destructors may still launch. `mutex` is over
// the members, and is taken before the companion's.
struct Process {
  Companion companion;
  std::mutex mutex;
  std::map<CUcontext, WatchedContext> contexts;
  std::map<CUgraphExec, Graph> graphs;
  std::map<const void*, const void*> images;  // that libraries were given, which may keep them
  std::set<const HostcallUnit*> units;        // of `hostcall nvcc`
  u64 units_version = 1;
  std::atomic<bool> has_captured = false;
  bool leaving = false;

  // These two are for those who hold `mutex`.

  // The calling thread's context, which gets a job if it is new. Null if there is none.
  WatchedContext* current();
  // Connects the kernel if it is new and finished.
  Kernel& kernel(WatchedContext& context, void* function);

  // After a call that may have waited for the device, or has heard of a fault: brings the echo up
  // to date, and has the fault explained.
  void follow(bool failed);

  // Ends the jobs of the contexts that are chosen.
  enum Ending : u64 { exits, will_go, has_gone };
  void close(Ending why, const std::function<bool(const WatchedContext&)>& chosen);
  void close_primary(CUdevice device);  // before a reset

 private:
  void close(WatchedContext& context, Ending why);
};

Process& process();

bool is_fault(int status);

// What tells a stream from the context's others.
u64 stream_id(CUstream stream, bool per_thread);

}  // namespace hostcall
