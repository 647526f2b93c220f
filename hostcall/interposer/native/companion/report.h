// Telling `hostcall run` what has not been watched.
#pragma once

namespace hostcall {

// As wire/jobs/runs.py would. `type` names an event, and `why` needs no escapes. It takes no
// memory.
void report(const char* type, const char* why) noexcept;

}  // namespace hostcall
