// All that the stand-in knows of this process: its contexts, their kernels, and its graphs.
#pragma once

#include <hostcall/nvcc/unit.h>

#include <functional>
#include <map>
#include <memory>
#include <set>

#include "bookkeeper.h"
#include "companion.h"
#include "driver.h"
#include "marks.h"
#include "threads.h"

namespace hostcall {

// A CUDA context that has allocated or launched, and its job in the companion.
struct WatchedContext {
  CUcontext handle;
  u64 id;  // a handle is used again after a reset
  CUdevice device;
  CUstream own_stream = nullptr;  // the job's

  // The job's segment, while kernels may still write to it, and `activity` when last followed.
  const Header* header = nullptr;
  u32 shift = 0;
  u64 activity = 0;

  bool may_launch = false;  // the companion has been told
  BooksMemory* books = nullptr;
  std::optional<LaunchLog> log;
  MarkBudget budget;
  MarkWriter writer;
  std::vector<u64> seen_marks;  // by the watch, for each lane
  std::vector<u64> under_way;   // for each call that is launching now, the launches before it
  std::unordered_map<u64, std::shared_ptr<Stream>> streams;  // by id
  std::unordered_map<void*, Kernel> kernels;                 // by CUfunction or CUkernel
  std::set<const HostcallUnit*> units;                       // that are connected
  u64 units_version = 0;
  bool has_met_fault = false;  // in putting a mark
  bool has_units = false;      // of any kind, whose kernels nothing tells from others

  // It has a job that records launches, and has not failed.
  bool is_watched() const { return header && log; }
  // The driver has all launches up to this one.
  u64 launches_passed_on() const { return under_way.empty() ? log->launches() : under_way.front(); }
  // Whether any kernel may have printed, allocated or freed so far.
  bool has_written_records() const;

  std::shared_ptr<Stream> stream(CUstream stream, bool per_thread);
  void forget_stream(u64 id);
};

// A kernel in a graph.
struct GraphKernel {
  CUgraphNode node;
  Kernel kernel;
  Shape shape;
};

// A graph that can be launched.
struct Graph {
  u64 id = 0;
  std::vector<GraphKernel> nodes;
  std::vector<MemoryNode> memory;

  // These are for the context that last launched it.
  u64 context_id = 0;
  std::vector<Grid> grids;
  std::vector<size_t> writers;  // the first node of each kernel that writes records
  Written list;
  bool is_always_certain = false;
};

// It is never destroyed, since the program's own destructors may still launch. `mutex` is over
// the members, and is taken before the companion's.
struct Process {
  Companion companion;
  Bookkeeper bookkeeper;
  // The watch holds this while it asks the driver, and so does whatever destroys a stream or a
  // context, or begins a capture. It is taken before `mutex`.
  std::timed_mutex querying;
  std::mutex mutex;
  std::map<CUcontext, WatchedContext> contexts;
  std::map<CUgraphExec, Graph> graphs;
  u64 graphs_made = 0;
  std::map<CUgraphNode, std::vector<CUgraph>> conditional_bodies;
  std::map<CUfunction, std::array<u32, 3>> block_shapes;  // for cuLaunchGrid
  std::map<u64, u64> captures;  // the streams that have begun one, and their contexts' ids
  std::map<const void*, const void*> images;  // that libraries were given, which may keep them
  std::set<const HostcallUnit*> units;        // of `hostcall nvcc`
  u64 units_version = 1;
  std::atomic<bool> has_captured = false;
  std::atomic<bool> has_own_job = false;  // whose rings we do not see
  std::atomic<u64> copies = 0;  // and other work of a stream that is no launch, and can fault
  bool has_green_context = false;
  std::atomic<bool> leaving = false;

  // These five are for those who hold `mutex`.

  // The calling thread's context, which gets a job if it is new. Null if there is none.
  WatchedContext* current();
  WatchedContext* current_before_launching();  // while the program can still set CUDA's limits
  WatchedContext* current_if_watched();
  WatchedContext* find(CUcontext handle, u64 id);
  // Connects the kernel if it is new and finished.
  Kernel& kernel(WatchedContext& context, void* function);

  // After a call that may have waited for the device, or has heard of a fault: brings the echo up
  // to date, and has the fault explained.
  void follow(bool failed);

  // For the status of a call that can hear of a fault, which is then explained. Returns what the
  // program would have got if there were no dumps.
  int heard(int status);

  // Ends the jobs of the contexts that are chosen.
  enum Ending : u64 { exits, will_go, has_gone };
  void close(Ending why, const std::function<bool(const WatchedContext&)>& chosen);
  void close_primary(CUdevice device);  // before a reset

 private:
  void open(WatchedContext& context);
  void close(WatchedContext& context, Ending why);
  void start_watch();

  bool has_watch_ = false;
  std::map<int, int> undumped_;  // a fault after a dump, and what it would have been
};

Process& process();

bool is_fault(int status);

// What tells a stream from the context's others.
u64 stream_id(CUstream stream, bool per_thread);

}  // namespace hostcall
