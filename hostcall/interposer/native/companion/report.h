// Telling `hostcall run` what has not been watched, and what has no job to go to.
#pragma once

namespace hostcall {

// As wire/jobs/runs.py would. `type` names an event, and `why` needs no escapes. It takes no
// memory.
void report(const char* type, const char* why) noexcept;

// An event as a line of JSON. False if `run` is out of reach.
bool report_event(const char* line) noexcept;

}  // namespace hostcall
