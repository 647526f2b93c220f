// Telling the driver's functions and statuses apart, by what they say about a program.
#pragma once

#include <algorithm>
#include <initializer_list>
#include <string_view>

#include "hooks/driver.h"

namespace hostcall {

inline bool has_any(std::string_view name, std::initializer_list<const char*> parts) {
  return std::ranges::any_of(parts, [&](const char* part) { return name.find(part) != name.npos; });
}

inline bool launches_kernel(std::string_view name) {
  return name.starts_with("cuLaunch") && !name.starts_with("cuLaunchHostFunc");
}

inline bool lacks_code(int status) {
  return status == CUDA_ERROR_NO_BINARY_FOR_GPU || status == CUDA_ERROR_UNSUPPORTED_PTX_VERSION;
}

// A program that is on its way out after a failure frees and waits, but does none of these.
inline bool is_new_work(std::string_view name) {
  return has_any(name, {"Launch", "cuMemcpy", "cuMemset", "cuMemAlloc", "cuMemHostAlloc",
                        "cuMemCreate", "cuModuleLoad"});
}

// Whether healthy programs fail so, or the allocation table has it.
inline bool is_routine(const Call& call, bool is_for_fork) {
  std::string_view name = call.name;
  if (has_any(name, {"Destroy", "Free", "Unload", "Release", "Unregister", "cuGetProcAddress",
                     "cuGetExportTable", "cuGetError", "cuProfiler", "cuCoredump"}))
    return true;
  if (is_for_fork || lacks_code(*call.status)) return false;
  switch (*call.status) {
    case CUDA_ERROR_NOT_READY:
    case CUDA_ERROR_DEINITIALIZED:
    case CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED:
    case CUDA_ERROR_PEER_ACCESS_NOT_ENABLED:
    case CUDA_ERROR_PRIMARY_CONTEXT_ACTIVE:
    case CUDA_ERROR_GRAPH_EXEC_UPDATE_FAILURE: return true;
    case CUDA_ERROR_OUT_OF_MEMORY:
      return has_any(name, {"cuMemAlloc", "cuMemHostAlloc", "cuMemCreate", "Array"});
    // CUDA's runtime may try a call first, and only then give the thread a context.
    case CUDA_ERROR_NOT_INITIALIZED:
    case CUDA_ERROR_INVALID_CONTEXT:
    case CUDA_ERROR_CONTEXT_IS_DESTROYED:
      if (call.may_be_runtimes) return true;
  }
  // Most that get something are questions, to which a failure is one of the answers.
  bool is_needed =
      name == "cuDeviceGet" ||
      has_any(name, {"cuModuleGetFunction", "cuLibraryGetKernel", "cuKernelGetFunction", "cuIpc"});
  return !is_needed && has_any(name, {"Get", "cuCtxPop", "cuMemRetainAllocationHandle"});
}

}  // namespace hostcall
