// The driver's functions that have hooks, by their exported names.
#pragma once

#include "hooks/call.h"

// `STREAMED` functions have a second form, for code whose default stream is the thread's own.
#define HOSTCALL_WITH_OWN_HOOKS(PLAIN, STREAMED)                     \
  PLAIN(cuGetProcAddress, get_address)                               \
  PLAIN(cuGetProcAddress_v2, get_address)                            \
  PLAIN(cuInit, initialize)                                          \
  PLAIN(cuDevicePrimaryCtxRetain, retain_device)                     \
  PLAIN(cuModuleLoad, load_module_file)                              \
  PLAIN(cuModuleLoadData, load_module)                               \
  PLAIN(cuModuleLoadDataEx, load_module)                             \
  PLAIN(cuModuleLoadFatBinary, load_module)                          \
  PLAIN(cuModuleUnload, unload)                                      \
  PLAIN(cuLibraryLoadData, load_library)                             \
  PLAIN(cuLibraryLoadFromFile, load_library_file)                    \
  PLAIN(cuLibraryUnload, unload)                                     \
  STREAMED(cuLaunchKernel, _ptsz, launch)                            \
  STREAMED(cuLaunchCooperativeKernel, _ptsz, launch_cooperative)     \
  STREAMED(cuLaunchKernelEx, _ptsz, launch_configured)               \
  PLAIN(cuFuncSetBlockShape, set_block_shape)                        \
  PLAIN(cuLaunch, launch_block)                                      \
  PLAIN(cuLaunchGrid, launch_grid)                                   \
  PLAIN(cuLaunchGridAsync, launch_grid_in_stream)                    \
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
  PLAIN(cuGraphExecMemcpyNodeSetParams, update_copy)                 \
  PLAIN(cuGraphExecMemsetNodeSetParams, update_copy)                 \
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
  PLAIN(cuEventSynchronize, may_wait)                                \
  PLAIN(cuEventQuery, may_wait)                                      \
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
  PLAIN(cuMemFreeHost, free_pinned)                                  \
  STREAMED(cuMemFreeAsync, _ptsz, free_in_stream)                    \
  PLAIN(cuMemGetInfo_v2, measure_room)                               \
  PLAIN(cuIpcGetMemHandle, share_block)                              \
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
  PLAIN(cuCtxSetLimit, set_limit)                                    \
  PLAIN(cuCtxDetach, release_device)                                 \
  PLAIN(cuCtxDestroy, destroy_context)                               \
  PLAIN(cuCtxDestroy_v2, destroy_context)                            \
  PLAIN(cuDevicePrimaryCtxReset, reset_device)                       \
  PLAIN(cuDevicePrimaryCtxReset_v2, reset_device)                    \
  PLAIN(cuDevicePrimaryCtxRelease, release_device)                   \
  PLAIN(cuDevicePrimaryCtxRelease_v2, release_device)

#define HOSTCALL_QUEUEING(STREAMED)                            \
  STREAMED(cuMemcpy, _ptds, CopyThatWaits::in<>)               \
  STREAMED(cuMemcpyHtoD_v2, _ptds, CopyThatWaits::in<>)        \
  STREAMED(cuMemcpyHtoA_v2, _ptds, CopyThatWaits::in<>)        \
  STREAMED(cuMemcpyAtoH_v2, _ptds, CopyThatWaits::in<>)        \
  STREAMED(cuMemcpy2D_v2, _ptds, CopyThatWaits::in<>)          \
  STREAMED(cuMemcpy2DUnaligned_v2, _ptds, CopyThatWaits::in<>) \
  STREAMED(cuMemcpy3D_v2, _ptds, CopyThatWaits::in<>)          \
  STREAMED(cuMemcpyDtoD_v2, _ptds, Copy::in<>)                 \
  STREAMED(cuMemcpyDtoA_v2, _ptds, Copy::in<>)                 \
  STREAMED(cuMemcpyAtoD_v2, _ptds, Copy::in<>)                 \
  STREAMED(cuMemcpyAtoA_v2, _ptds, Copy::in<>)                 \
  STREAMED(cuMemcpyPeer, _ptds, Copy::in<>)                    \
  STREAMED(cuMemcpy3DPeer, _ptds, Copy::in<>)                  \
  STREAMED(cuMemcpyAsync, _ptsz, CopyThatWaits::in<3>)         \
  STREAMED(cuMemcpyDtoHAsync_v2, _ptsz, CopyThatWaits::in<3>)  \
  STREAMED(cuMemcpyAtoHAsync_v2, _ptsz, CopyThatWaits::in<4>)  \
  STREAMED(cuMemcpy2DAsync_v2, _ptsz, CopyThatWaits::in<1>)    \
  STREAMED(cuMemcpy3DAsync_v2, _ptsz, CopyThatWaits::in<1>)    \
  STREAMED(cuMemcpyHtoDAsync_v2, _ptsz, Copy::in<3>)           \
  STREAMED(cuMemcpyDtoDAsync_v2, _ptsz, Copy::in<3>)           \
  STREAMED(cuMemcpyHtoAAsync_v2, _ptsz, Copy::in<4>)           \
  STREAMED(cuMemcpyPeerAsync, _ptsz, Copy::in<5>)              \
  STREAMED(cuMemcpy3DPeerAsync, _ptsz, Copy::in<1>)            \
  STREAMED(cuMemcpyBatchAsync, _ptsz, Copy::in<8>)             \
  STREAMED(cuMemcpyBatchAsync_v2, _ptsz, Copy::in<7>)          \
  STREAMED(cuMemcpy3DBatchAsync, _ptsz, Copy::in<4>)           \
  STREAMED(cuMemcpy3DBatchAsync_v2, _ptsz, Copy::in<3>)        \
  STREAMED(cuMemcpyWithAttributesAsync, _ptsz, Copy::in<4>)    \
  STREAMED(cuMemcpy3DWithAttributesAsync, _ptsz, Copy::in<2>)  \
  STREAMED(cuMemBatchDecompressAsync, _ptsz, Copy::in<4>)      \
  STREAMED(cuMemsetD8_v2, _ptds, Copy::in<>)                   \
  STREAMED(cuMemsetD16_v2, _ptds, Copy::in<>)                  \
  STREAMED(cuMemsetD32_v2, _ptds, Copy::in<>)                  \
  STREAMED(cuMemsetD2D8_v2, _ptds, Copy::in<>)                 \
  STREAMED(cuMemsetD2D16_v2, _ptds, Copy::in<>)                \
  STREAMED(cuMemsetD2D32_v2, _ptds, Copy::in<>)                \
  STREAMED(cuMemsetD8Async, _ptsz, Copy::in<3>)                \
  STREAMED(cuMemsetD16Async, _ptsz, Copy::in<3>)               \
  STREAMED(cuMemsetD32Async, _ptsz, Copy::in<3>)               \
  STREAMED(cuMemsetD2D8Async, _ptsz, Copy::in<5>)              \
  STREAMED(cuMemsetD2D16Async, _ptsz, Copy::in<5>)             \
  STREAMED(cuMemsetD2D32Async, _ptsz, Copy::in<5>)             \
  STREAMED(cuStreamWriteValue32_v2, _ptsz, Copy::in<0>)        \
  STREAMED(cuStreamWriteValue64_v2, _ptsz, Copy::in<0>)        \
  STREAMED(cuStreamBatchMemOp_v2, _ptsz, WaitOrWrite::in<0>)   \
  STREAMED(cuStreamWaitEvent, _ptsz, Wait::in<0>)              \
  STREAMED(cuStreamWaitValue32_v2, _ptsz, Wait::in<0>)         \
  STREAMED(cuStreamWaitValue64_v2, _ptsz, Wait::in<0>)         \
  STREAMED(cuLaunchHostFunc, _ptsz, Wait::in<0>)               \
  STREAMED(cuLaunchHostFunc_v2, _ptsz, Wait::in<0>)            \
  STREAMED(cuStreamAddCallback, _ptsz, Wait::in<0>)            \
  STREAMED(cuWaitExternalSemaphoresAsync, _ptsz, Wait::in<3>)

#define HOSTCALL_HOOKED(PLAIN, STREAMED) \
  HOSTCALL_WITH_OWN_HOOKS(PLAIN, STREAMED) HOSTCALL_QUEUEING(STREAMED)

namespace hostcall::hooks {

#define HOSTCALL_DECLARE(name, hook) int hook(Call&);
#define HOSTCALL_DECLARE_STREAMED(name, suffix, hook) int hook(Call&);
HOSTCALL_WITH_OWN_HOOKS(HOSTCALL_DECLARE, HOSTCALL_DECLARE_STREAMED)

// The rest differ only in what they give a stream, and in which of their arguments that stream is.
enum class Queued { copy, copy_that_waits, wait, wait_or_write };
constexpr int in_default_stream = -1;
int queue(Call& call, int stream_at, Queued what);

template <Queued what>
struct Queues {
  template <int stream_at = in_default_stream>
  static int in(Call& call) {
    return queue(call, stream_at, what);
  }
};
using Copy = Queues<Queued::copy>;                      // or a memset
using CopyThatWaits = Queues<Queued::copy_that_waits>;  // or may, so kernels' output is shown then
using Wait = Queues<Queued::wait>;                      // for an event, a value or the host
using WaitOrWrite = Queues<Queued::wait_or_write>;

}  // namespace hostcall::hooks
