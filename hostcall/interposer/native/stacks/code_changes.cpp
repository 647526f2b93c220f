#include "stacks/code_changes.h"

#include <algorithm>

#include "hooks/call.h"

namespace hostcall {
namespace {

int note_change(int, void* code) {
  u32 version = *reinterpret_cast<u32*>(static_cast<char*>(code) + version_in_code);
  code_changes.newest_version = std::max<u32>(code_changes.newest_version, version);
  code_changes.count++;
  return 0;
}

}  // namespace

// For adapters/boot/_hostcall_start.py, which holds the GIL. Before Python 3.12 it does nothing.
EXPORT void hostcall_watch_code() {
  const void* (*current_interpreter)(), *(*main_interpreter)();
  int (*add_watcher)(int (*)(int event, void* code));
  int (*at_exit)(void (*)());
  void (*clear_error)();
  if (code_changes.interpreter || !find_function(add_watcher, "PyCode_AddWatcher") ||
      !find_function(current_interpreter, "PyInterpreterState_Get") ||
      !find_function(main_interpreter, "PyInterpreterState_Main") ||
      !find_function(at_exit, "Py_AtExit") || !find_function(clear_error, "PyErr_Clear") ||
      current_interpreter() != main_interpreter())
    return;
  // A program can start Python again, which then has the same address and no watcher.
  if (at_exit([] { code_changes.interpreter = nullptr; })) return;
  if (add_watcher(note_change) < 0) return clear_error();
  code_changes.count++;
  code_changes.interpreter = main_interpreter();
}

}  // namespace hostcall
