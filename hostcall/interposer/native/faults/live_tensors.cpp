// Asking the program's Python for the types and shapes of its tensors, after a fault.
// adapters/boot/_hostcall_tensors.py gives the function, which takes the GIL.
#include "process/process.h"

namespace hostcall {
namespace {

// Writes the list, and returns its size.
using List = size_t (*)(char* out, size_t room);

struct Lister {
  List list = nullptr;
};

}  // namespace

// It waits for a call that is under way, so the caller must not hold the GIL.
EXPORT void hostcall_set_tensor_lister(List list) {
  guarded([&] { Locked<Lister>()->list = list; });
}

// For the companion, on a thread that can wait for as long as the program keeps the GIL.
EXPORT size_t hostcall_list_tensors(char* out, size_t room) {
  Locked<Lister> lister;
  return lister->list ? lister->list(out, room) : 0;
}

}  // namespace hostcall
