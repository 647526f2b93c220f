#include "process/contexts.h"

#include <sys/syscall.h>
#include <unistd.h>

#include "hooks/hooked.h"

namespace hostcall {
namespace {

constinit std::atomic<bool> has_green_contexts = false;

[[gnu::noinline]] u64 own_stream_id() {
  thread_local u64 own = u64(syscall(SYS_gettid)) << 8 | u64(CU_STREAM_PER_THREAD);
  return own;
}

}  // namespace

int hooks::create_green_context(Call& call) {
  has_green_contexts = true;
  return call.pass_on();
}

StreamPlace place_of(CUstream stream, bool per_thread) {
  StreamPlace place;
  place.handle = handle_of(stream, per_thread);
  bool is_own = place.handle == CU_STREAM_PER_THREAD;
  bool is_default = is_own || place.handle == CU_STREAM_LEGACY;
  CUcontext current = nullptr;
  DRIVER(cuCtxGetCurrent)(&current);
  CUcontext owner = is_default ? current : nullptr;
  // Before CUDA 12.5 nothing tells a green context, which then has a job of its own.
  if (!has_green_contexts || DRIVER(cuStreamGetCtx_v2)(place.handle, &owner, &place.green))
    if (!is_default) DRIVER(cuStreamGetCtx)(place.handle, &owner);
  if (unsigned long long id; owner && !DRIVER(cuCtxGetId)(owner, &id)) place.context = {owner, id};
  place.id = !is_default ? u64(stream) : (is_own ? own_stream_id() : 0) + u64(place.green);
  place.is_elsewhere = !is_default && owner != current;
  return place;
}

}  // namespace hostcall
