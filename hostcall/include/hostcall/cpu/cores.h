// How many threads of this process can run at once.
#pragma once

#include <sched.h>

namespace hostcall {

// `if_unknown` is for a system that does not say.
inline int usable_cores(int if_unknown = 1) {
  cpu_set_t set;
  return sched_getaffinity(0, sizeof set, &set) ? if_unknown : CPU_COUNT(&set);
}

}  // namespace hostcall
