// How hc:: reaches the runtime from code that another compiler has built: by a call of printf whose
// format is empty. So it links without hostcall, and both the pass and a trampoline can serve it.
// The format's next bytes are "hc" and the service, and its one argument points to a Request.
//
// Programs outlive releases, so this may only grow.
#pragma once

#include "call_layout.h"

namespace hostcall {

enum class Service : char { check, bounds, first, every, flush, mark, call };

// The arguments of that service's function in hc/services.h, and where it was called.
struct Request {
  const char* text;
  const void* value;
  const char* file;
  u32 line;
  int result;  // as it is with no job, until the runtime has answered
};

// In the variable hc::detail::state of such code. Nothing calls printf for hc:: while it is zero.
constexpr u32 requests_are_served = 1, spans_are_unchecked = 2;

// The host function by which such code asks for a site. It is a uint32 of eight uint64.
constexpr const char* site_function = "hostcall site";
constexpr u64 site_signature = u64(Type::uint32_) | u64(Type::uint64_) * 0x10842108420;

}  // namespace hostcall
