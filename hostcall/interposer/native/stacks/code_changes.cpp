#include "stacks/code_changes.h"

#include "hooks/call.h"

namespace hostcall {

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
  if (add_watcher([](int, void*) { return code_changes.count++, 0; }) < 0) return clear_error();
  code_changes.count++;
  code_changes.interpreter = main_interpreter();
}

}  // namespace hostcall
