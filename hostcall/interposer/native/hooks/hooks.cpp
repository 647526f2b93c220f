// The hooks for starting, waiting and ending. None changes what a call would return.
#include <string_view>

#include "failed_calls/failed_calls.h"
#include "faults/dumps.h"
#include "guard_pages/guarding.h"
#include "hooks/hooked.h"
#include "launches/launching.h"
#include "process/ending.h"

namespace hostcall {
namespace {

// Passes on a wait for a stream of that context, and logs what it has seen done.
int wait_for(Call& call, ContextKey key, u64 stream) {
  Process& state = process();
  auto with_log = [&](auto use) {
    std::lock_guard lock(state.mutex);
    if (WatchedContext* context = state.find(key); context && context->log) use(*context);
  };
  u64 launches = 0;
  // A launch is logged before the driver has it, so one of another thread may not be covered.
  with_log([&](WatchedContext& context) { launches = context.launches_passed_on(); });
  int status = state.checked(call.pass_on());
  if (!status)
    with_log([&](WatchedContext& context) {
      context.log->add_wait(stream, launches);
      context.may_be_held &= stream != LaunchLog::all_streams;
    });
  if (status != CUDA_ERROR_NOT_READY) state.follow(false);
  return status;
}

int wait_for(Call& call, CUstream stream) {
  StreamPlace place = place_of(stream, call.per_thread);
  return wait_for(call, place.context, place.id);
}

// A green context has only some of its primary one's streams.
int wait_for(Call& call, CUcontext given) {
  StreamPlace place;
  {
    InContext in(given);
    place = place_of(nullptr, false);
  }
  return wait_for(call, place.context, place.green ? place.id : LaunchLog::all_streams);
}

bool is_gone(const WatchedContext& context) {
  unsigned long long id = 0;
  int status = DRIVER(cuCtxGetId)(context.key.handle, &id);
  return status ? !is_fault(status) : id != context.key.id;
}

}  // namespace

int hooks::get_address(Call& call) {
  auto [name, function, version, flags, _] = ARGUMENTS(call, cuGetProcAddress);
  int status = call.pass_on();
  if (status || !*function) return status;
  std::string_view asked = name;
  bool per_thread = flags & CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM;
  if (version / 1000 > CUDA_VERSION / 1000) {  // it may give a name other arguments
    if (asked != "cuLaunchKernel") return status;
    process().has_unhooked_launches = true;
    report("Skipped", "precompiled kernels and launches of a CUDA that is newer than hostcall");
  } else if (asked == "cuCtxSynchronize" && version >= 13000) {
    *function = wrapped("cuCtxSynchronize_v2", *function, per_thread);
  } else if (asked == "cuGraphAddNode" && version >= 12030) {
    *function = wrapped("cuGraphAddNode_v2", *function, per_thread);
  } else if (asked.starts_with("cuMemcpy") && asked.ends_with("BatchAsync") && version >= 13000) {
    *function = wrapped((std::string(asked) + "_v2").c_str(), *function, per_thread);
  } else if (asked != "cuGraphExecKernelNodeSetParams" || version >= 12000) {
    *function = wrapped(name, *function, per_thread);
  }
  return status;
}

int hooks::initialize(Call& call) {
  process().companion.start();
  if (is_exact()) keep_debugger_at_exit();
  int status = call.pass_on();
  if (!status) set_up_dumps();
  if (!status) note_start_of_cuda();
  return status;
}

int hooks::retain_device(Call& call) {
  process().companion.expect_context();
  return call.pass_on();
}

int hooks::wait_for_context(Call& call) { return wait_for(call, CUcontext()); }

int hooks::wait_for_given_context(Call& call) {
  return wait_for(call, std::get<0>(ARGUMENTS(call, cuCtxSynchronize_v2)));
}

int hooks::wait_for_stream(Call& call) {
  return wait_for(call, std::get<0>(ARGUMENTS(call, cuStreamSynchronize)));
}

int hooks::copy_to_host(Call& call) {
  auto [to, from, size] = ARGUMENTS(call, cuMemcpyDtoH);
  auto wait = [](Call& its) { return wait_for(its, CUstream()); };
  return size ? log_and_queue(call, nullptr, wait) : call.pass_on();
}

int hooks::may_wait(Call& call) {
  int status = process().checked(call.pass_on());
  if (status != CUDA_ERROR_NOT_READY) process().follow(false);
  return status;
}

int hooks::may_fail(Call& call) { return process().checked(call.pass_on()); }

int hooks::set_limit(Call& call) {
  int status = may_fail(call);
  if (!status) process().read_stack_limit(current_context());
  return status;
}

int hooks::destroy_context(Call& call) {
  CUcontext handle = std::get<0>(ARGUMENTS(call, cuCtxDestroy));
  end_jobs(Ending::will_go, [&](auto& context) { return context.key.handle == handle; });
  return call.pass_on();
}

int hooks::destroy_green_context(Call& call) {
  CUgreenCtx green = std::get<0>(ARGUMENTS(call, cuGreenCtxDestroy));
  for (std::lock_guard lock(process().mutex); auto& [_, context] : process().contexts)
    for (auto [id, stream] : decltype(context.streams)(context.streams))
      if (green && stream->place.green == green) context.forget_stream(id);
  return release_device(call);
}

int hooks::reset_device(Call& call) {
  end_primary_job(std::get<0>(ARGUMENTS(call, cuDevicePrimaryCtxReset)));
  return call.pass_on();
}

// Only afterwards can it be known whether that was the last reference to a context. The job of one
// that has failed ends first, since second processes may still need its memory.
int hooks::release_device(Call& call) {
  using namespace std::chrono_literals;
  process().follow(false);
  end_jobs(Ending::will_go, [](auto& context) { return context.is_settled && !context.header; });
  check_guarded([](auto&) { return true; }, 0ms);
  end_jobs(Ending::has_gone, is_gone, [&] { call.pass_on(); });
  return *call.status;
}

}  // namespace hostcall
