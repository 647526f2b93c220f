// Tracking the blocks in PyTorch's pool.
//
// Its allocator tells its profiler of each block, by two functions of another library. They
// are defined here too, so the loader binds it to these, which pass each call on. A version that
// has other arguments has other names for them, and never gets here.
#include <dlfcn.h>

#include "memory/pools.h"

namespace hostcall {
namespace {

const Owner& torch_pool() {
  static const Owner& pool = owner_named(OwnerKind::user, "PyTorch");
  return pool;
}

// c10::Device.
struct TorchDevice {
  signed char type, index;

  bool is_cuda() const { return type == 1; }
};

// The function that the caller would have been bound to without us.
template <class Function>
[[gnu::cold, gnu::noinline]] Function bound_for(std::atomic<Function>& found, const char* name,
                                                void* caller) {
  void* function = find_symbol(RTLD_NEXT, name);
  if (Dl_info in; !function && dladdr(caller, &in))
    if (void* library = dlopen(in.dli_fname, RTLD_LAZY | RTLD_NOLOAD))
      function = find_symbol(library, name);
  return found = reinterpret_cast<Function>(function);
}

}  // namespace

#define TORCH_USAGE "_ZN3c1027reportMemoryUsageToProfilerEPvlmmNS_6DeviceE"
#define TORCH_FAILURE "_ZN3c1027reportOutOfMemoryToProfilerElmmNS_6DeviceE"
EXPORT void torch_usage(u64, long, size_t, size_t, TorchDevice) asm(TORCH_USAGE);
EXPORT void torch_failure(long, size_t, size_t, TorchDevice) asm(TORCH_FAILURE);

// `change` is negative for a free.
[[gnu::hot, gnu::flatten]] void torch_usage(u64 address, long change, size_t used, size_t reserved,
                                            TorchDevice device) {
  if (device.is_cuda() && address)
    guarded([&] {
      if (!pools_are_open()) return;
      if (change < 0)
        track_pooled_free(address);
      else
        track_pooled(torch_pool(), device.index, address, change);
    });
  static std::atomic<decltype(&torch_usage)> next;
  if (next || bound_for(next, TORCH_USAGE, __builtin_return_address(0)))
    next.load()(address, change, used, reserved, device);
}

// Also if pools are not tracked, since the driver does not know of a pool's own limit.
void torch_failure(long size, size_t used, size_t reserved, TorchDevice device) {
  if (device.is_cuda() && tracking_level() != TrackingLevel::none)
    guarded([&] { track_pooled(torch_pool(), device.index, 0, size); });
  static std::atomic<decltype(&torch_failure)> next;
  if (next || bound_for(next, TORCH_FAILURE, __builtin_return_address(0)))
    next.load()(size, used, reserved, device);
}

}  // namespace hostcall
