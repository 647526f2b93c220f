// What the runtime needs from the machine. The rest of it is the same code on a GPU and on a CPU.
#pragma once

#ifdef __CUDACC__
#include "platform_cuda.h"
#else
#include "cpu/platform.h"
#endif
