// The CUDA driver, which is found at run time. Only this folder needs cuda.h.
#pragma once

#include <cuda.h>
#include <dlfcn.h>

#include <stdexcept>
#include <string>

namespace hostcall {

inline void* find_in_driver(const char* name) {
  void* function = dlsym(dlopen("libcuda.so.1", RTLD_NOW), name);
  if (!function) throw std::runtime_error(std::string("the driver lacks ") + name);
  return function;
}

}  // namespace hostcall

// A pointer to a function of cuda.h. Take it before it is needed, since the loader's lock may be
// held while a kernel waits.
#define HOSTCALL_QUOTE(name) #name
#define HOSTCALL_DRIVER(name) \
  reinterpret_cast<decltype(&name)>(::hostcall::find_in_driver(HOSTCALL_QUOTE(name)))
