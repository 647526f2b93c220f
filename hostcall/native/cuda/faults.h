// The errors after which a context can do no more work.
#pragma once

#include <cuda.h>

namespace hostcall {

constexpr auto error_of_external_device = CUresult(911);  // which cuda.h 13.0 does not name

constexpr int cuda_faults[] = {CUDA_ERROR_ASSERT,
                               CUDA_ERROR_ILLEGAL_ADDRESS,
                               CUDA_ERROR_ILLEGAL_INSTRUCTION,
                               CUDA_ERROR_MISALIGNED_ADDRESS,
                               CUDA_ERROR_INVALID_PC,
                               CUDA_ERROR_INVALID_ADDRESS_SPACE,
                               CUDA_ERROR_HARDWARE_STACK_ERROR,
                               CUDA_ERROR_LAUNCH_FAILED,
                               CUDA_ERROR_LAUNCH_TIMEOUT,
                               CUDA_ERROR_ECC_UNCORRECTABLE,
                               CUDA_ERROR_TENSOR_MEMORY_LEAK,
                               CUDA_ERROR_CONTAINED,
                               CUDA_ERROR_NVLINK_UNCORRECTABLE,
                               CUDA_ERROR_MPS_CLIENT_TERMINATED,
                               error_of_external_device};

}  // namespace hostcall
