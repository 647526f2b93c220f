// Passing on a launch, with its record, its progress marks and its stamp.
#pragma once

#include "process/process.h"

namespace hostcall {

// What a call launches: one kernel, or a graph's. Neither, if there is nothing to record.
struct Work {
  Grid grid{};
  void* function = nullptr;
  bool overlaps = false;  // it may start before the stream's last launch has ended
  Graph* graph = nullptr;
};

// Whether what is put in the stream runs later, from a graph or a graphics API's list of commands.
bool is_capturing(CUstream stream, bool per_thread);

// A kernel is given as `function`, and is connected if it is new. `describe` is called with the
// process's mutex held, and the stream's turn.
int log_and_launch(Call& call, CUstream stream, void* function,
                   const std::function<Work(WatchedContext&)>& describe);

}  // namespace hostcall
