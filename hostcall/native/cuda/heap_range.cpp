#include "../heap.h"
#include "driver.h"

namespace hostcall {
namespace {

// A range of a GPU's addresses. Only these calls go through while another thread is blocked in a
// copy, a free or a module load.
//
// Growth assumes that none of them waits for the kernel that has asked. CUDA does not promise that:
// it says that cuMemSetAccess and cuMemUnmap may synchronize. If one does, the kernel's own
// deadline in `grow` (heap/pages.h) ends the wait, and that malloc gives null.
class CudaRange : public Range {
 public:
  CudaRange(u64 context, u64 address, std::string properties, std::string access, size_t accessors)
      : context_(reinterpret_cast<CUcontext>(context)),
        properties_(std::move(properties)),
        access_(std::move(access)),
        accessors_(accessors) {
    address_ = address;
  }

 private:
  bool back(u64 address, u64 bytes) override {
    auto* properties = reinterpret_cast<const CUmemAllocationProp*>(properties_.data());
    auto* access = reinterpret_cast<const CUmemAccessDesc*>(access_.data());
    CUmemGenericAllocationHandle handle;
    if (set_context_(context_) || create_(&handle, bytes, properties, 0)) return false;
    bool mapped = !map_(address, bytes, 0, handle, 0);
    release_(handle);  // the mapping keeps the memory
    if (mapped && !set_access_(address, bytes, access, accessors_)) return true;
    if (mapped) unmap_(address, bytes);
    return false;
  }

  CUcontext context_;
  std::string properties_;
  std::string access_;
  size_t accessors_;
  decltype(&cuCtxSetCurrent) set_context_ = HOSTCALL_DRIVER(cuCtxSetCurrent);
  decltype(&cuMemCreate) create_ = HOSTCALL_DRIVER(cuMemCreate);
  decltype(&cuMemMap) map_ = HOSTCALL_DRIVER(cuMemMap);
  decltype(&cuMemRelease) release_ = HOSTCALL_DRIVER(cuMemRelease);
  decltype(&cuMemSetAccess) set_access_ = HOSTCALL_DRIVER(cuMemSetAccess);
  decltype(&cuMemUnmap) unmap_ = HOSTCALL_DRIVER(cuMemUnmap);
};

}  // namespace

std::shared_ptr<Range> adopt_from_cuda(u64 context, u64 address, std::string properties,
                                       std::string access, size_t accessors) {
  return std::make_shared<CudaRange>(context, address, std::move(properties), std::move(access),
                                     accessors);
}

}  // namespace hostcall
