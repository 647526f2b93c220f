#include "driver.h"

#include <dlfcn.h>

#include <stdexcept>
#include <string>

namespace hostcall {

void* find_in_driver(const char* name) {
  void* function = dlsym(dlopen("libcuda.so.1", RTLD_NOW), name);
  if (!function) throw std::runtime_error(std::string("the driver lacks ") + name);
  return function;
}

}  // namespace hostcall
