// What the driver refuses: a launch beyond the limits of an H100, code for another GPU, and with
// FAKE_FORKS_FAIL any call in the child of a fork. A kernel's name says what it was compiled with.
#include <unistd.h>

#include "fake.h"

namespace {

constexpr unsigned most_threads = 1024, most_in_y = 65535, default_shared_bytes = 48 << 10;
constexpr unsigned processors = 132, blocks_on_each = 2;

std::map<std::string, unsigned> opted_in;  // dynamic shared bytes, by kernel
pid_t process_that_started;

unsigned threads_of(CUfunction kernel) {
  return kernel->name == "bounded" ? 128 : kernel->name == "heavy" ? 384 : most_threads;
}

unsigned shared_bytes_of(CUfunction kernel) {
  return opted_in.contains(kernel->name) ? opted_in[kernel->name] : default_shared_bytes;
}

}  // namespace

CUresult refusal_of_fork(bool starts) {
  if (starts && !process_that_started) process_that_started = getpid();
  bool is_child = process_that_started && process_that_started != getpid();
  return is_child && getenv("FAKE_FORKS_FAIL") ? CUDA_ERROR_NOT_INITIALIZED : CUDA_SUCCESS;
}

CUresult refusal_of_launch(CUfunction kernel, unsigned x, unsigned y, unsigned threads,
                           unsigned shared_bytes) {
  if (kernel->name == "foreign") return CUDA_ERROR_NO_BINARY_FOR_GPU;
  if (!x || y > most_in_y || threads > most_threads || shared_bytes > shared_bytes_of(kernel))
    return CUDA_ERROR_INVALID_VALUE;
  return threads > threads_of(kernel) ? CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES : CUDA_SUCCESS;
}

int limit_of_device(CUdevice_attribute which) {
  switch (which) {
    case CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK:
    case CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_X:
    case CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_Y: return most_threads;
    case CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_X: return INT32_MAX;
    case CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Y: return most_in_y;
    case CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_BLOCK: return 65536;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN: return 227 << 10;
    case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT: return processors;
    case CU_DEVICE_ATTRIBUTE_MPS_ENABLED: return getenv("FAKE_MPS") != nullptr;
    default: return 0;
  }
}

API cuFuncGetAttribute(int* value, CUfunction_attribute which, CUfunction kernel) {
  *value = which == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK           ? threads_of(kernel)
           : which == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES ? shared_bytes_of(kernel)
           : which == CU_FUNC_ATTRIBUTE_NUM_REGS ? (kernel->name == "heavy" ? 168 : 32)
                                                 : 0;
  return status();
}

API cuFuncSetAttribute(CUfunction kernel, CUfunction_attribute, int bytes) {
  if (bytes > 227 << 10) return CUDA_ERROR_INVALID_VALUE;
  opted_in[kernel->name] = bytes;
  return status();
}

API cuOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks, CUfunction, int, size_t) {
  *blocks = blocks_on_each;
  return status();
}

API cuLaunchCooperativeKernel(CUfunction kernel, unsigned x, unsigned, unsigned, unsigned threads,
                              unsigned, unsigned, unsigned, CUstream stream, void** arguments) {
  if (x > processors * blocks_on_each) return CUDA_ERROR_COOPERATIVE_LAUNCH_TOO_LARGE;
  return cuLaunchKernel(kernel, x, 1, 1, threads, 1, 1, 0, stream, arguments, nullptr);
}

// It returns what it is given, so that a test can have any failure.
API cuCtxSetCacheConfig(CUfunc_cache wanted) { return status() ? status() : CUresult(wanted); }

// These two succeed only if their last arguments have come through.
API cuTexRefSetMipmapLevelClamp(CUtexref, float least, float most) {
  return least == 1.5f && most == 2.5f ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}
API cuTensorMapEncodeIm2col(CUtensorMap*, CUtensorMapDataType, cuuint32_t, void*, const cuuint64_t*,
                            const cuuint64_t*, const int*, const int*, cuuint32_t, cuuint32_t,
                            const cuuint32_t*, CUtensorMapInterleave, CUtensorMapSwizzle,
                            CUtensorMapL2promotion, CUtensorMapFloatOOBfill fifteenth) {
  return fifteenth == 1 ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

API cuGetErrorString(CUresult error, const char** words) {
  *words = error == CUDA_ERROR_INVALID_VALUE ? "invalid argument" : nullptr;
  return *words ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}
