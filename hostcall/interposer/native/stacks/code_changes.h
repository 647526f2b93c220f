// Knowing that Python has made and destroyed no code. For as long as that holds, the address of an
// instruction tells its code object, which then need not be read.
#pragma once

#include <hostcall/layout.h>

#include <atomic>

namespace hostcall {

// From Python 3.12, each code object has a higher version here than those before it, or else zero.
constexpr int version_in_code = 92;

struct CodeChanges {
  std::atomic<const void*> interpreter;  // the one that is watched, if any
  std::atomic<u64> count;
  std::atomic<u32> newest_version;  // of the code that has been seen to be made

  // A number that changes whenever the code of that interpreter does, or zero if that is not known.
  u64 in(const void* given) const {
    return given == interpreter ? count.load(std::memory_order_relaxed) : 0;
  }
};
inline constinit CodeChanges code_changes = {};

}  // namespace hostcall
