// What tells the stand-in of recompiled kernels: the adapters, and nvcc/glue.h in a program from
// `hostcall nvcc`. The glue works whether or not the library is preloaded, and released programs
// call its five functions, so those stay as they are.
#include "process.h"

namespace hostcall {
namespace {

// The units that the current context lacks. The launch may be of any, and others may come from
// code that we cannot see.
std::vector<const HostcallUnit*> unconnected_units(u64& version) {
  Process& state = process();
  CUcontext handle = nullptr;
  unsigned long long id = 0;
  if (!DRIVER(cuCtxGetCurrent)(&handle) && handle) DRIVER(cuCtxGetId)(handle, &id);
  std::lock_guard lock(state.mutex);
  version = state.units_version;
  auto found = state.contexts.find(handle);
  bool known = found != state.contexts.end() && found->second.id == id;
  if (state.leaving || (known && found->second.units_version == version)) return {};
  return {state.units.begin(), state.units.end()};
}

}  // namespace

EXPORT void hostcall_add(const HostcallUnit* unit) {
  if (unit->layout == HostcallUnit::asserts_removed)
    return report("AssertsRemoved", static_cast<const char*>(unit->anchor));
  std::lock_guard lock(process().mutex);
  process().units.insert(unit);
  process().units_version++;
}

EXPORT void hostcall_remove(const HostcallUnit* unit) {
  std::lock_guard lock(process().mutex);
  process().units.erase(unit);
  for (auto& [_, context] : process().contexts) context.units.erase(unit);
}

EXPORT void hostcall_launching() {
  Process& state = process();
  u64 version;
  std::map<const HostcallUnit*, void*> anchors;
  auto units = unconnected_units(version);
  if (units.empty()) return;
  // With no lock of ours, since the runtime takes its own, and loads images.
  if (int device; units.front()->current_device(&device)) return;  // the launch will fail too
  for (const HostcallUnit* unit : units)
    if (void* anchor = nullptr; !unit->anchor || !unit->locate(&anchor, unit->anchor))
      anchors[unit] = anchor;  // the others were dropped as unused

  std::lock_guard lock(state.mutex);
  WatchedContext* context = state.current();
  if (!context) return;
  context->has_units = true;
  for (auto [unit, anchor] : anchors)
    if (state.units.contains(unit) && context->units.insert(unit).second &&
        !state.companion.tell(
            {Message::unit, u64(context->handle), {u64(anchor), unit->layout}, "nvcc"}))
      report("Missed", "an nvcc program has no companion");
  context->units_version = version;
}

EXPORT void hostcall_synchronized(int failed) { process().follow(failed); }

EXPORT void hostcall_resetting() {
  CUdevice device;
  if (!intercepting() && !DRIVER(cuCtxGetDevice)(&device)) process().close_primary(device);
}

// An adapter has loaded a module, or one with a unit at `anchor`. Returns whether that is
// connected.
EXPORT int hostcall_adopt(const char* framework, u64 module, u64 anchor) {
  Process& state = process();
  std::lock_guard lock(state.mutex);
  WatchedContext* context = state.current();
  if (!context) return false;
  context->has_units |= anchor != 0;
  Message message{Message::module, u64(context->handle), {module}, framework};
  if (anchor) message = {Message::unit, u64(context->handle), {anchor, layout_version}, framework};
  return state.companion.tell(message).has_value();
}

// The program has a job of its own for a context.
EXPORT void hostcall_share(u64 context) {
  process().has_own_job = true;
  process().companion.tell({Message::shared, context});
}

}  // namespace hostcall
