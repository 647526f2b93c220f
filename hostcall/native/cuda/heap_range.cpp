#include "../heap.h"
#include "driver.h"

namespace hostcall {

// Only these calls go through while another thread is blocked in a copy, a free or a module load.
//
// Growth assumes that none of them waits for the kernel that has asked. CUDA does not promise that:
// it says that cuMemSetAccess and cuMemUnmap may synchronize. If one does, the kernel's own
// deadline in `grow` (heap/pages.h) ends the wait, and that malloc gives null.
std::shared_ptr<Range> adopt_from_cuda(u64 context, u64 start, std::string properties,
                                       std::string access, size_t accessors) {
  auto set_context = HOSTCALL_DRIVER(cuCtxSetCurrent);
  auto create = HOSTCALL_DRIVER(cuMemCreate);
  auto map = HOSTCALL_DRIVER(cuMemMap);
  auto release = HOSTCALL_DRIVER(cuMemRelease);
  auto set_access = HOSTCALL_DRIVER(cuMemSetAccess);
  auto unmap = HOSTCALL_DRIVER(cuMemUnmap);
  return std::make_shared<Range>(start, [=](u64 address, u64 bytes) {
    auto* wanted = reinterpret_cast<const CUmemAllocationProp*>(properties.data());
    auto* rights = reinterpret_cast<const CUmemAccessDesc*>(access.data());
    CUmemGenericAllocationHandle handle;
    if (set_context(CUcontext(context)) || create(&handle, bytes, wanted, 0)) return false;
    bool mapped = !map(address, bytes, 0, handle, 0);
    release(handle);  // the mapping keeps the memory
    if (mapped && !set_access(address, bytes, rights, accessors)) return true;
    if (mapped) unmap(address, bytes);
    return false;
  });
}

}  // namespace hostcall
