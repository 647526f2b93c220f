// Our own calls of the driver, which pass no hook.
#pragma once

#include <atomic>

#include "cuda/driver.h"
#include "hooks/call.h"

namespace hostcall {

// Fails as the driver would if it lacks the function.
template <class... Types>
struct DriverFunction {
  CUresult (*function)(Types...);
  CUresult operator()(Types... arguments) const {
    return function ? function(arguments...) : CUDA_ERROR_NOT_FOUND;
  }
};
template <class... Types>
DriverFunction(CUresult (*)(Types...)) -> DriverFunction<Types...>;

// cuda.h turns a name into that of its version, which is why it is quoted in a second step.
#define DRIVER(name)                                                 \
  [] {                                                               \
    static std::atomic<void*> found;                                 \
    void* known = found;                                             \
    if (!known) [[unlikely]]                                         \
      found = known = original_named(HOSTCALL_QUOTE(name));          \
    return DriverFunction{reinterpret_cast<decltype(&name)>(known)}; \
  }()

// The arguments of a hooked call, by the function's declaration.
#define ARGUMENTS(call, name) (call).arguments(static_cast<decltype(&name)>(nullptr))

}  // namespace hostcall
