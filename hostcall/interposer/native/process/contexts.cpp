#include "process/contexts.h"

#include <sys/syscall.h>
#include <unistd.h>

namespace hostcall {
namespace {

constinit std::atomic<bool> has_green_contexts = false;

u64 own_stream_id() {
  thread_local u64 own = u64(syscall(SYS_gettid)) << 8 | u64(CU_STREAM_PER_THREAD);
  return own;
}

}  // namespace

void expect_green_contexts() { has_green_contexts = true; }

ContextKey key_of(CUcontext handle) {
  unsigned long long id = 0;
  return handle && !DRIVER(cuCtxGetId)(handle, &id) ? ContextKey{handle, id} : ContextKey{};
}

StreamPlace place_of(CUstream stream, bool per_thread) {
  StreamPlace place;
  place.handle = stream ? stream : per_thread ? CU_STREAM_PER_THREAD : CU_STREAM_LEGACY;
  bool is_own = place.handle == CU_STREAM_PER_THREAD;
  bool is_default = is_own || place.handle == CU_STREAM_LEGACY;
  CUcontext current = nullptr;
  DRIVER(cuCtxGetCurrent)(&current);
  CUcontext owner = is_default ? current : nullptr;
  // Before CUDA 12.5 nothing tells a green context, which then has a job of its own.
  if (!has_green_contexts || DRIVER(cuStreamGetCtx_v2)(place.handle, &owner, &place.green))
    if (!is_default) DRIVER(cuStreamGetCtx)(place.handle, &owner);
  place.context = key_of(owner);
  place.id = !is_default ? u64(stream) : (is_own ? own_stream_id() : 0) + u64(place.green);
  place.is_elsewhere = !is_default && owner != current;
  place.can_be_queried = !is_default || (!is_own && !place.green);
  return place;
}

}  // namespace hostcall
