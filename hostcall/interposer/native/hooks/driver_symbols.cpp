// Finding the driver's functions without the loader's lock. A program can call the driver from the
// constructor of a library, and then holds that lock while it waits for a thread of ours.
#include <dlfcn.h>

#include <atomic>
#include <stdexcept>

#include "cuda/driver.h"
#include "hooks/call.h"
#include "hooks/loaded_libraries.h"

namespace hostcall {

void* original_named(const char* name) {
  static std::atomic<void*> driver;
  static std::atomic<link_map*> map;
  if (!driver) {
    link_map* found = nullptr;
    void* opened = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
    if (!opened) return nullptr;
    dlinfo(opened, RTLD_DI_LINKMAP, &found);
    map = found;
    driver = opened;
  }
  void* own = map ? defined_in(*map, name) : nullptr;
  return own ? own : find_symbol(driver, name);
}

void* find_in_driver(const char* name) {
  void* function = original_named(name);
  return function ? function : throw std::runtime_error("the driver lacks a function");
}

}  // namespace hostcall
