// The device's side of a port: a call to the job's agent thread that waits for its answer.
#pragma once

#include "context.h"
#include "platform.h"

namespace hostcall {

constexpr u32 no_answer = ~0u;

// The caller has the port to itself. `calls` counts them, so that a late answer to an earlier call
// is not taken for this one's.
HOSTCALL_INLINE u32 call_port(Port& port, u64& calls, u32 first, u32 second, u64 patience) {
  u32 ticket = fetch_add(&calls, 1) + 1;
  store_unit(&port.request, first, second, 0, ticket);
  for (u64 start = now();; nap(5000)) {
    bool late = now() - start > patience;  // first, so that one look always follows the deadline
    u64 answer = load_host(&port.answer);
    if (answer >> 32 == ticket) return u32(answer);
    if (late) return no_answer;
  }
}

}  // namespace hostcall
