// What the runtime needs from the machine. The rest of it is the same code on a GPU and on a CPU.
#pragma once

#ifdef __CUDACC__
#include "platform_cuda.h"
#else
#include "cpu/platform.h"
#endif

namespace hostcall {

// Sleeps for `pause` nanoseconds, and makes it half as long again while it is under `enough`.
HOSTCALL_INLINE void nap_and_grow(u32& pause, u32 enough) {
  nap(pause);
  pause += pause < enough ? pause / 2 : 0;
}

}  // namespace hostcall
