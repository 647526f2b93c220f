// The hooks for loading images, which give the driver an instrumented one in the program's place.
#include <cstdlib>

#include "hooks/hooked.h"
#include "process/process.h"

namespace hostcall {
namespace {

enum class Loaded { module, library };

// Putting code into a context waits for all its kernels, and one may be waiting for this thread.
bool can_load_without_waiting() {
  ContextKey key = current_context();
  std::lock_guard lock(process().mutex);
  WatchedContext* context = process().find(key);
  if (!context || !context->log) return bool(key);
  return process().captures.empty() && !context->log->is_busy() && !context->may_be_held;
}

// The driver loads lazily, and so can take an image that it refuses at the first launch, when it is
// too late for another. This brings that forward for one kernel, as far as is safe. Returns the
// refusal, or zero.
int try_out(Loaded kind, void* handle) {
  int status = CUDA_SUCCESS;
  CUfunction function = nullptr;
  if (kind == Loaded::module) {
    if (!DRIVER(cuModuleEnumerateFunctions)(&function, 1, CUmodule(handle)) && function)
      status = DRIVER(cuFuncLoad)(function);
  } else if (unsigned count; !DRIVER(cuLibraryGetKernelCount)(&count, CUlibrary(handle))) {
    if (!count) return CUDA_ERROR_NO_BINARY_FOR_GPU;
    if (CUkernel kernel; can_load_without_waiting() &&
                         !DRIVER(cuLibraryEnumerateKernels)(&kernel, 1, CUlibrary(handle)))
      status = DRIVER(cuKernelGetFunction)(&function, kernel);
  }
  return is_fault(status) ? CUDA_SUCCESS : status;
}

// Unloading would spoil a capture, so what was refused then stays, and with it its image.
bool unload_refused(Loaded kind, void* handle) {
  if (std::lock_guard lock(process().mutex); !process().captures.empty()) return false;
  if (kind == Loaded::module) DRIVER(cuModuleUnload)(CUmodule(handle));
  if (kind == Loaded::library) DRIVER(cuLibraryUnload)(CUlibrary(handle));
  return true;
}

// Loads the image that the companion makes of the call's second argument, or else the program's
// own. If that argument is a path, `from_memory` names the function that takes an image there.
int load_either(Call& call, Loaded kind, const char* from_memory, u64& line_table) {
  Process& state = process();
  u64 given = call.words[1];
  bool is_path = from_memory;
  auto loader = is_path ? reinterpret_cast<Function>(original_named(from_memory)) : call.original;
  if (!given || !loader) return call.pass_on();
  Message message{
      Message::image, {}, {.address = is_path ? 0 : given}, is_path ? (const char*)given : ""};
  Answer answer = state.companion.tell(message).value_or(Answer{});
  auto* image = reinterpret_cast<void*>(answer.image);
  line_table = answer.line_table;
  if (!image) return call.pass_on();

  auto handle = [&] { return *reinterpret_cast<void**>(call.words[0]); };
  Call changed = call;
  changed.words[1] = u64(image);
  changed.original = loader;
  int refusal = changed.pass_on();
  bool stays = !refusal && (refusal = try_out(kind, handle())) && !unload_refused(kind, handle());
  if (!refusal) call.status = CUDA_SUCCESS;
  if (!refusal && kind == Loaded::library) {  // which may keep using it
    std::lock_guard lock(state.mutex);
    state.images[handle()] = image;
    return CUDA_SUCCESS;
  }
  if (!stays) std::free(image);
  if (refusal && !call.pass_on() && !try_out(kind, handle()))
    state.companion.tell({Message::refused, {}, {.refusal = u64(refusal), .frees = answer.frees}});
  return *call.status;
}

int load(Call& call, Loaded kind, const char* from_memory = nullptr) {
  u64 line_table = 0;
  int status = load_either(call, kind, from_memory, line_table);
  if (status || kind != Loaded::module) return status;
  std::lock_guard lock(process().mutex);
  process().line_tables[*reinterpret_cast<void**>(call.words[0])] = line_table;
  return status;
}

// Handles are used again, as soon as the driver has unloaded theirs.
void forget_kernels() {
  std::lock_guard lock(process().mutex);
  for (auto& [_, context] : process().contexts) context.forget_kernels();
}

}  // namespace

int hooks::load_module(Call& call) { return load(call, Loaded::module); }
int hooks::load_library(Call& call) { return load(call, Loaded::library); }
int hooks::load_module_file(Call& call) { return load(call, Loaded::module, "cuModuleLoadData"); }
int hooks::load_library_file(Call& call) {
  return load(call, Loaded::library, "cuLibraryLoadData");
}

int hooks::unload(Call& call) {
  Process& state = process();
  void* image = nullptr;
  auto* handle = reinterpret_cast<const void*>(call.words[0]);
  {
    std::lock_guard lock(state.mutex);
    if (auto kept = state.images.extract(handle)) image = kept.mapped();
    state.line_tables.erase(handle);
  }
  forget_kernels();
  int status = call.pass_on();
  if (!status) std::free(image);
  forget_kernels();
  return status;
}

}  // namespace hostcall
