// What tells the interposer of recompiled kernels: the adapters, and nvcc/glue.h in a program from
// `hostcall nvcc`. The glue works whether or not the library is preloaded, and released programs
// call its five functions, so those stay as they are.
#include "process/ending.h"

namespace hostcall {
namespace {

// Under the process's mutex. The child of a fork has them too.
std::set<const HostcallUnit*>& units() {
  static auto& all = *new std::set<const HostcallUnit*>;
  return all;
}

using Anchors = std::map<const HostcallUnit*, void*>;

// The units that the current context lacks. The launch may be of any, and others may come from
// code that we cannot see.
Anchors unconnected_units(u64& version) {
  Process& state = process();
  ContextKey key = current_context();
  std::lock_guard lock(state.mutex);
  version = state.units_version;
  WatchedContext* context = state.find(key);
  Anchors lacking;
  if (state.leaving || (context && context->units_version == version)) return lacking;
  for (const HostcallUnit* unit : units())
    if (!context || !context->units.contains(unit)) lacking[unit] = nullptr;
  if (context && lacking.empty()) context->units_version = version;
  return lacking;
}

// The current context, which now has a job if it can. Empty if there is none.
ContextKey ready_context(bool has_units) {
  ContextKey key = current_context();
  Lock lock(process().mutex);
  WatchedContext* context = process().ready_to_launch(lock, key);
  if (context) context->has_units |= has_units;
  return context ? key : ContextKey{};
}

void connect_units(const Anchors& anchors, u64 version) {
  Process& state = process();
  ContextKey key = ready_context(true);
  if (!key) return;
  for (auto [unit, anchor] : anchors)
    if (!state.companion.tell({Message::unit,
                               key,
                               {.anchor = u64(anchor), .layout = unit->layout, .version = version},
                               "nvcc"}))
      report("Missed", "an nvcc program has no companion");
  std::lock_guard lock(state.mutex);
  WatchedContext* context = state.find(key);
  if (!context) return;
  for (auto [unit, _] : anchors)
    if (units().contains(unit)) context->units.insert(unit);
  context->units_version = version;
}

}  // namespace

EXPORT void hostcall_add(const HostcallUnit* unit) {
  if (unit->layout == HostcallUnit::asserts_removed)
    return report("AssertsRemoved", static_cast<const char*>(unit->anchor));
  guarded([&] {
    std::lock_guard lock(process().mutex);
    units().insert(unit);
    process().units_version++;
  });
}

EXPORT void hostcall_remove(const HostcallUnit* unit) {
  guarded([&] {
    std::lock_guard lock(process().mutex);
    units().erase(unit);
    for (auto& [_, context] : process().contexts) context.units.erase(unit);
  });
}

EXPORT void hostcall_launching() {
  u64 version = 0;
  Anchors anchors;
  guarded([&] { anchors = unconnected_units(version); });
  // With no lock of ours, since the runtime takes its own, and through the hooks, since it loads
  // images. If it has no device, the launch will fail too.
  if (int device; anchors.empty() || anchors.begin()->first->current_device(&device)) return;
  for (auto at = anchors.begin(); at != anchors.end();) {
    auto& [unit, anchor] = *at;
    bool is_unused = unit->anchor && unit->locate(&anchor, unit->anchor);  // and was dropped
    at = is_unused ? anchors.erase(at) : std::next(at);
  }
  guarded([&] { connect_units(anchors, version); });
}

EXPORT void hostcall_synchronized(int failed) {
  guarded([&] { process().follow(failed); });
}

EXPORT void hostcall_resetting() {
  guarded([] {
    if (CUdevice device; !intercepting() && !DRIVER(cuCtxGetDevice)(&device))
      end_primary_job(device);
  });
}

// An adapter has loaded a module, or one with a unit at `anchor`. Returns whether that is
// connected.
EXPORT int hostcall_adopt(const char* framework, u64 module, u64 anchor) {
  bool is_connected = false;
  guarded([&] {
    ContextKey key = ready_context(anchor != 0);
    Message message{Message::module, key, {.module = module}, framework};
    if (anchor)
      message = {Message::unit, key, {.anchor = anchor, .layout = layout_version}, framework};
    is_connected = key && process().companion.tell(message).has_value();
  });
  return is_connected;
}

// The program has a job of its own for a context.
EXPORT void hostcall_share(u64 context) {
  guarded([&] {
    process().has_own_job = true;
    process().companion.tell({Message::shared, {CUcontext(context)}});
  });
}

}  // namespace hostcall
