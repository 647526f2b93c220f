// How much the interposer tells of a failed call. hostcall/diagnosis/driver_errors.py relies on it.
#pragma once

#include <hostcall/layout.h>

namespace hostcall {

constexpr u64 most_counted_failures = 1000;  // of a site. Later, only powers of two are told.
constexpr int followed_launches = 8;         // after a site's first failure

}  // namespace hostcall
