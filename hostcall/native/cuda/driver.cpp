#include "driver.h"

#include <dlfcn.h>

#include <stdexcept>
#include <string>

#include "../hang_watch.h"

namespace hostcall {

void* find_in_driver(const char* name) {
  void* function = dlsym(dlopen("libcuda.so.1", RTLD_NOW), name);
  if (!function) throw std::runtime_error(std::string("the driver lacks ") + name);
  return function;
}

std::function<void()> cuda_wait(u64 context) {
  auto set_context = HOSTCALL_DRIVER(cuCtxSetCurrent);
  auto synchronize = HOSTCALL_DRIVER(cuCtxSynchronize);
  return [=] {
    if (!set_context(reinterpret_cast<CUcontext>(context))) synchronize();
  };
}

}  // namespace hostcall
