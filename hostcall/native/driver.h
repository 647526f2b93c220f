// Functions of the CUDA driver, which is found at run time. Each returns zero for success.
#pragma once

#include <dlfcn.h>

#include <stdexcept>
#include <string>

namespace hostcall {

// Look it up before it is needed: the loader's lock may be taken while a kernel waits.
template <class... Argument>
auto driver_function(const char* name) -> int (*)(Argument...) {
  void* function = dlsym(dlopen("libcuda.so.1", RTLD_NOW), name);
  if (!function) throw std::runtime_error(std::string("the driver lacks ") + name);
  return reinterpret_cast<int (*)(Argument...)>(function);
}

}  // namespace hostcall
