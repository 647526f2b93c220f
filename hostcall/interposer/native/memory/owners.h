// Telling the user's allocations from those of a framework's pool or of one of CUDA's libraries.
#pragma once

#include <string>

#include "memory/allocation_table_layout.h"

namespace hostcall {

// There is one for each kind and name, which is never destroyed.
struct Owner {
  OwnerKind kind;
  std::string name;  // of the library, or of the pool that it has or is in
};

[[gnu::cold]] const Owner& owner_named(OwnerKind kind, const std::string& name);

// By the native code that has called CUDA's runtime or driver. It can take the loader's lock.
const Owner& calling_owner();

}  // namespace hostcall
