// The hooks for starting, loading, waiting and ending. None changes what a call would return.
#include <string_view>

#include "dumps.h"
#include "hooked.h"
#include "process.h"

namespace hostcall {
namespace {

// Loads the image that the companion makes of the call's second argument, or else the program's
// own. `loader` takes the same arguments, with an image in memory for the second.
int load(Call& call, bool is_path, Function loader, bool keeps_image) {
  Process& state = process();
  u64 given = call.words[1];
  if (!given || !loader) return call.pass_on();
  Message message{Message::image, 0, {is_path ? 0 : given}, is_path ? (const char*)given : ""};
  auto* image =
      reinterpret_cast<const void*>(state.companion.tell(message).value_or(Answer{}).words[0]);
  if (!image) return call.pass_on();

  Call changed = call;
  changed.words[1] = u64(image);
  changed.original = loader;
  int status = changed.pass_on();
  if (!status && keeps_image) {
    std::lock_guard lock(state.mutex);
    state.images[*reinterpret_cast<void**>(call.words[0])] = image;
    return status;
  }
  discard_image(image);
  if (!status) return status;
  int own_status = call.pass_on();
  if (!own_status) state.companion.tell({Message::refused, 0, {u64(status), u64(image)}});
  return own_status;
}

Function loader_named(const char* name) { return reinterpret_cast<Function>(original_named(name)); }

// Passes on a wait for a stream of the current context, and logs what it has seen done.
int wait_for(Call& call, u64 stream) {
  Process& state = process();
  CUcontext handle = nullptr;
  DRIVER(cuCtxGetCurrent)(&handle);
  auto with_log = [&](auto use) {
    std::lock_guard lock(state.mutex);
    if (auto found = state.contexts.find(handle);
        found != state.contexts.end() && found->second.log)
      use(found->second);
  };
  u64 launches = 0;
  // A launch is logged before the driver has it, so one of another thread may not be covered.
  with_log([&](WatchedContext& context) { launches = context.launches_passed_on(); });
  int status = state.heard(call.pass_on());
  if (!status) with_log([&](WatchedContext& context) { context.log->add_wait(stream, launches); });
  if (status != CUDA_ERROR_NOT_READY) state.follow(false);
  return status;
}

bool is_gone(const WatchedContext& context) {
  unsigned long long id = 0;
  int status = DRIVER(cuCtxGetId)(context.handle, &id);
  return status ? !is_fault(status) : id != context.id;
}

}  // namespace

int hooks::get_address(Call& call) {
  auto [name, function, version, flags, _] = ARGUMENTS(call, cuGetProcAddress);
  int status = call.pass_on();
  if (status || !*function) return status;
  std::string_view asked = name;
  bool per_thread = flags & CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM;
  if (version / 1000 > CUDA_VERSION / 1000) {  // it may give a name other arguments
    if (asked == "cuLaunchKernel")
      report("Skipped", "finished kernels and launches of a CUDA that is newer than hostcall");
  } else if (asked == "cuCtxSynchronize" && version >= 13000) {
    *function = wrapped("cuCtxSynchronize_v2", *function, per_thread);
  } else if (asked == "cuGraphAddNode" && version >= 12030) {
    *function = wrapped("cuGraphAddNode_v2", *function, per_thread);
  } else if (asked != "cuGraphExecKernelNodeSetParams" || version >= 12000) {
    *function = wrapped(name, *function, per_thread);
  }
  return status;
}

int hooks::initialize(Call& call) {
  process().companion.start();
  if (is_exact()) spare_debugger_at_exit();
  int status = call.pass_on();
  if (!status) set_up_dumps();
  return status;
}

int hooks::load_module(Call& call) { return load(call, false, call.original, false); }
int hooks::load_library(Call& call) { return load(call, false, call.original, true); }

int hooks::load_module_file(Call& call) {
  return load(call, true, loader_named("cuModuleLoadData"), false);
}

int hooks::load_library_file(Call& call) {
  return load(call, true, loader_named("cuLibraryLoadData"), true);
}

int hooks::unload(Call& call) {
  Process& state = process();
  const void* image = nullptr;
  auto* handle = reinterpret_cast<const void*>(call.words[0]);
  {
    std::lock_guard lock(state.mutex);
    if (auto kept = state.images.extract(handle)) image = kept.mapped();
  }
  int status = call.pass_on();
  if (!status) discard_image(image);
  std::lock_guard lock(state.mutex);
  for (auto& [_, context] : state.contexts) context.kernels.clear();  // handles are used again
  return status;
}

int hooks::wait_for_context(Call& call) { return wait_for(call, LaunchLog::all_streams); }

int hooks::wait_for_given_context(Call& call) {
  auto [given] = ARGUMENTS(call, cuCtxSynchronize_v2);
  CUcontext current = nullptr;
  DRIVER(cuCtxGetCurrent)(&current);
  return !given || given == current ? wait_for_context(call) : may_wait(call);
}

int hooks::wait_for_stream(Call& call) {
  auto [stream] = ARGUMENTS(call, cuStreamSynchronize);
  return wait_for(call, stream_id(stream, call.per_thread));
}

int hooks::copy_to_host(Call& call) {
  auto [to, from, size] = ARGUMENTS(call, cuMemcpyDtoH);
  return size ? wait_for(call, stream_id(nullptr, call.per_thread)) : call.pass_on();
}

int hooks::may_wait(Call& call) {
  int status = process().heard(call.pass_on());
  if (status != CUDA_ERROR_NOT_READY) process().follow(false);
  return status;
}

int hooks::may_fail(Call& call) { return process().heard(call.pass_on()); }

int hooks::queue_copy(Call& call) {
  process().copies++;
  return may_fail(call);
}

int hooks::queue_copy_to_host(Call& call) {
  process().copies++;
  return may_wait(call);
}

// It shares its faults with the primary context, and has a job of its own.
int hooks::use_green_context(Call& call) {
  Process& state = process();
  {
    std::lock_guard lock(state.mutex);
    state.has_green_context = true;
    for (auto& [_, context] : state.contexts)
      if (context.log) context.log->memory().flags |= LogMemory::shares_faults;
  }
  return call.pass_on();
}

int hooks::set_dumps(Call& call) {
  give_dumps_to_program();
  return call.pass_on();
}

int hooks::destroy_context(Call& call) {
  CUcontext handle = std::get<0>(ARGUMENTS(call, cuCtxDestroy));
  std::lock_guard no_query(process().querying);
  process().close(Process::will_go, [&](auto& context) { return context.handle == handle; });
  return call.pass_on();
}

int hooks::destroy_green_context(Call& call) {
  CUcontext handle = nullptr;
  DRIVER(cuCtxFromGreenCtx)(&handle, std::get<0>(ARGUMENTS(call, cuGreenCtxDestroy)));
  std::lock_guard no_query(process().querying);
  process().close(Process::will_go, [&](auto& context) { return context.handle == handle; });
  return call.pass_on();
}

int hooks::reset_device(Call& call) {
  std::lock_guard no_query(process().querying);
  process().close_primary(std::get<0>(ARGUMENTS(call, cuDevicePrimaryCtxReset)));
  return call.pass_on();
}

// Only afterwards can it be known whether that was the last reference.
int hooks::release_device(Call& call) {
  process().follow(false);
  std::lock_guard no_query(process().querying);
  int status = call.pass_on();
  process().close(Process::has_gone, is_gone);
  return status;
}

}  // namespace hostcall
