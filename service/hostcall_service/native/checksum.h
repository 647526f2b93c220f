// The store's checksum is the xxHash library's XXH64, so that any tool can check a store.
#pragma once

#include <hostcall/layout.h>
#include <stddef.h>

namespace hostcall {

// Set once, before any use, by hostcall_service/__init__.py.
inline u64 (*checksum)(const void* data, size_t size, u64 seed);

}  // namespace hostcall
