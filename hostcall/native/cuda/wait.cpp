#include "../hang_watch.h"
#include "driver.h"

namespace hostcall {

std::function<void()> cuda_wait(u64 context) {
  auto set_context = HOSTCALL_DRIVER(cuCtxSetCurrent);
  auto synchronize = HOSTCALL_DRIVER(cuCtxSynchronize);
  return [=] {
    if (!set_context(reinterpret_cast<CUcontext>(context))) synchronize();
  };
}

}  // namespace hostcall
