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

// Also fills in what tells the stream from others.
[[gnu::hot, gnu::noinline]] CUcontext owner_of_stream(StreamPlace& place, CUcontext current) {
  bool is_own = place.handle == CU_STREAM_PER_THREAD;
  bool is_default = is_own || place.handle == CU_STREAM_LEGACY;
  CUcontext owner = is_default ? current : nullptr;
  // Before CUDA 12.5 nothing tells a green context, which then has a job of its own.
  if (!has_green_contexts || DRIVER(cuStreamGetCtx_v2)(place.handle, &owner, &place.green))
    if (!is_default) DRIVER(cuStreamGetCtx)(place.handle, &owner);
  place.id = !is_default ? u64(place.handle) : (is_own ? own_stream_id() : 0) + u64(place.green);
  place.is_elsewhere = !is_default && owner != current;
  return owner;
}

}  // namespace

int hooks::create_green_context(Call& call) {
  has_green_contexts = true;
  return call.pass_on();
}

StreamPlace place_of(CUstream stream, bool per_thread) {
  StreamPlace place;
  place.handle = handle_of(stream, per_thread);
  CUcontext owner = nullptr;
  DRIVER(cuCtxGetCurrent)(&owner);
  if (place.handle != CU_STREAM_LEGACY || has_green_contexts) [[unlikely]]
    owner = owner_of_stream(place, owner);
  if (unsigned long long id; owner && !DRIVER(cuCtxGetId)(owner, &id)) [[likely]]
    place.context = {owner, id};
  return place;
}

}  // namespace hostcall
