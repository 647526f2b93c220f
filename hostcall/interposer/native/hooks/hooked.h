// The driver's functions that have hooks, by their exported names.
#pragma once

#include "hooks/call.h"

// `STREAMED` functions have a second form, for code whose default stream is the thread's own.
#define HOSTCALL_HOOKED(PLAIN, STREAMED)                             \
  PLAIN(cuGetProcAddress, get_address)                               \
  PLAIN(cuGetProcAddress_v2, get_address)                            \
  PLAIN(cuInit, initialize)                                          \
  PLAIN(cuModuleLoad, load_module_file)                              \
  PLAIN(cuModuleLoadData, load_module)                               \
  PLAIN(cuModuleLoadDataEx, load_module)                             \
  PLAIN(cuModuleLoadFatBinary, load_module)                          \
  PLAIN(cuModuleUnload, unload)                                      \
  PLAIN(cuLibraryLoadData, load_library)                             \
  PLAIN(cuLibraryLoadFromFile, load_library_file)                    \
  PLAIN(cuLibraryUnload, unload)                                     \
  STREAMED(cuLaunchKernel, _ptsz, launch)                            \
  STREAMED(cuLaunchCooperativeKernel, _ptsz, launch)                 \
  STREAMED(cuLaunchKernelEx, _ptsz, launch_configured)               \
  PLAIN(cuFuncSetBlockShape, set_block_shape)                        \
  PLAIN(cuLaunch, launch_block)                                      \
  PLAIN(cuLaunchGrid, launch_grid)                                   \
  PLAIN(cuLaunchGridAsync, launch_grid_in_stream)                    \
  STREAMED(cuStreamWaitEvent, _ptsz, hold_stream)                    \
  STREAMED(cuStreamWaitValue32_v2, _ptsz, hold_stream)               \
  STREAMED(cuStreamWaitValue64_v2, _ptsz, hold_stream)               \
  STREAMED(cuStreamBatchMemOp_v2, _ptsz, hold_stream)                \
  STREAMED(cuLaunchHostFunc, _ptsz, hold_stream)                     \
  STREAMED(cuStreamAddCallback, _ptsz, hold_stream)                  \
  PLAIN(cuStreamDestroy, destroy_stream)                             \
  PLAIN(cuStreamDestroy_v2, destroy_stream)                          \
  PLAIN(cuGraphAddNode, add_node_without_edges)                      \
  PLAIN(cuGraphAddNode_v2, add_node)                                 \
  PLAIN(cuGraphAddNode_v3, add_node)                                 \
  STREAMED(cuGraphLaunch, _ptsz, launch_graph)                       \
  PLAIN(cuGraphInstantiate, instantiate)                             \
  PLAIN(cuGraphInstantiate_v2, instantiate)                          \
  PLAIN(cuGraphInstantiateWithFlags, instantiate)                    \
  STREAMED(cuGraphInstantiateWithParams, _ptsz, instantiate)         \
  PLAIN(cuGraphExecUpdate, update_graph)                             \
  PLAIN(cuGraphExecUpdate_v2, update_graph)                          \
  PLAIN(cuGraphExecKernelNodeSetParams_v2, update_node)              \
  PLAIN(cuGraphExecNodeSetParams, update_any_node)                   \
  PLAIN(cuGraphExecChildGraphNodeSetParams, update_child)            \
  PLAIN(cuGraphExecDestroy, destroy_graph)                           \
  STREAMED(cuStreamBeginCapture_v2, _ptsz, begin_capture)            \
  STREAMED(cuStreamBeginCaptureToGraph, _ptsz, begin_capture)        \
  STREAMED(cuStreamBeginCapture, _ptsz, begin_capture)               \
  STREAMED(cuStreamBeginRecaptureToGraph, _ptsz, begin_capture)      \
  STREAMED(cuStreamBeginCaptureToCig, _ptsz, begin_graphics_capture) \
  STREAMED(cuStreamEndCaptureToCig, _ptsz, end_capture)              \
  STREAMED(cuStreamEndCapture, _ptsz, end_capture)                   \
  PLAIN(cuCtxSynchronize, wait_for_context)                          \
  PLAIN(cuCtxSynchronize_v2, wait_for_given_context)                 \
  STREAMED(cuStreamSynchronize, _ptsz, wait_for_stream)              \
  STREAMED(cuStreamQuery, _ptsz, wait_for_stream)                    \
  STREAMED(cuMemcpyDtoH_v2, _ptds, copy_to_host)                     \
  STREAMED(cuMemcpy, _ptds, may_wait)                                \
  STREAMED(cuMemcpy2D_v2, _ptds, may_wait)                           \
  STREAMED(cuMemcpy2DUnaligned_v2, _ptds, may_wait)                  \
  STREAMED(cuMemcpy3D_v2, _ptds, may_wait)                           \
  STREAMED(cuMemcpyHtoD_v2, _ptds, may_wait)                         \
  STREAMED(cuMemcpyAsync, _ptsz, queue_copy_to_host)                 \
  STREAMED(cuMemcpyDtoHAsync_v2, _ptsz, queue_copy_to_host)          \
  PLAIN(cuEventSynchronize, may_wait)                                \
  PLAIN(cuEventQuery, may_wait)                                      \
  STREAMED(cuMemcpyHtoDAsync_v2, _ptsz, queue_copy)                  \
  STREAMED(cuMemcpyDtoDAsync_v2, _ptsz, queue_copy)                  \
  STREAMED(cuMemsetD8Async, _ptsz, queue_copy)                       \
  STREAMED(cuMemsetD16Async, _ptsz, queue_copy)                      \
  STREAMED(cuMemsetD32Async, _ptsz, queue_copy)                      \
  STREAMED(cuMemsetD2D8Async, _ptsz, queue_copy)                     \
  STREAMED(cuMemcpyPeerAsync, _ptsz, queue_copy)                     \
  STREAMED(cuWaitExternalSemaphoresAsync, _ptsz, queue_copy)         \
  STREAMED(cuMemcpy2DAsync_v2, _ptsz, queue_copy_to_host)            \
  STREAMED(cuMemcpy3DAsync_v2, _ptsz, queue_copy_to_host)            \
  STREAMED(cuEventRecord, _ptsz, may_fail)                           \
  PLAIN(cuMemAlloc_v2, allocate)                                     \
  PLAIN(cuMemAllocPitch_v2, allocate_pitched)                        \
  PLAIN(cuMemAllocManaged, allocate_managed)                         \
  PLAIN(cuMemAllocHost_v2, allocate_pinned)                          \
  PLAIN(cuMemHostAlloc, allocate_pinned)                             \
  STREAMED(cuMemAllocAsync, _ptsz, allocate_in_stream)               \
  STREAMED(cuMemAllocFromPoolAsync, _ptsz, allocate_from_pool)       \
  PLAIN(cuGraphAddMemAllocNode, add_allocating_node)                 \
  PLAIN(cuMemFree_v2, free_block)                                    \
  PLAIN(cuMemFreeHost, free_block)                                   \
  STREAMED(cuMemFreeAsync, _ptsz, free_in_stream)                    \
  PLAIN(cuArrayCreate_v2, create_array)                              \
  PLAIN(cuArray3DCreate_v2, create_3d_array)                         \
  PLAIN(cuMipmappedArrayCreate, create_mipmap)                       \
  PLAIN(cuArrayDestroy, destroy_array)                               \
  PLAIN(cuMipmappedArrayDestroy, destroy_array)                      \
  PLAIN(cuMemCreate, create_physical)                                \
  PLAIN(cuMemRetainAllocationHandle, retain_physical)                \
  PLAIN(cuMemRelease, release_physical)                              \
  PLAIN(cuMemMap, map_physical)                                      \
  PLAIN(cuMemUnmap, unmap_physical)                                  \
  PLAIN(cuCoredumpSetAttributeGlobal, set_dumps)                     \
  PLAIN(cuGreenCtxCreate, create_green_context)                      \
  PLAIN(cuGreenCtxDestroy, destroy_green_context)                    \
  PLAIN(cuCtxDestroy, destroy_context)                               \
  PLAIN(cuCtxDestroy_v2, destroy_context)                            \
  PLAIN(cuDevicePrimaryCtxReset, reset_device)                       \
  PLAIN(cuDevicePrimaryCtxReset_v2, reset_device)                    \
  PLAIN(cuDevicePrimaryCtxRelease, release_device)                   \
  PLAIN(cuDevicePrimaryCtxRelease_v2, release_device)

namespace hostcall::hooks {

#define HOSTCALL_DECLARE(name, hook) int hook(Call&);
#define HOSTCALL_DECLARE_STREAMED(name, suffix, hook) int hook(Call&);
HOSTCALL_HOOKED(HOSTCALL_DECLARE, HOSTCALL_DECLARE_STREAMED)

}  // namespace hostcall::hooks
