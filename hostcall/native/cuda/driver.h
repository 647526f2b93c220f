// The CUDA driver, which is found at run time. Only this folder needs cuda.h.
#pragma once

#include <cuda.h>

namespace hostcall {

// It is in driver.cpp, and the interposer has its own. Throws if the driver lacks the function.
void* find_in_driver(const char* name);

}  // namespace hostcall

// A pointer to a function of cuda.h. Take it before it is needed, since the loader's lock may be
// held while a kernel waits.
#define HOSTCALL_QUOTE(name) #name
#define HOSTCALL_DRIVER(name) \
  reinterpret_cast<decltype(&name)>(::hostcall::find_in_driver(HOSTCALL_QUOTE(name)))
