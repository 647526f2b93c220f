// Passing on a launch, with its record, its progress marks and its stamp.
#pragma once

#include "process.h"

namespace hostcall {

// What a call launches: one kernel, or a graph's. Neither, if there is nothing to record.
struct Work {
  Grid grid{};
  void* function = nullptr;
  bool overlaps = false;  // it may start before the stream's last launch has ended
  Graph* graph = nullptr;
};

// Whether what is put in the stream goes into a graph.
bool is_capturing(CUstream stream, bool per_thread);

// `describe` is called with the process's mutex held, and connects the kernels that are new.
int log_and_launch(Call& call, CUstream stream,
                   const std::function<Work(WatchedContext&)>& describe);

}  // namespace hostcall
