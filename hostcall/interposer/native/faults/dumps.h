// The driver's core dumps, under --exact. The driver writes one to a pipe, and a thread of ours
// passes it to the companion in memory. So no disk holds it, and we know when one begins.
//
// After a dump the driver lets the device run on for a tenth of a second or more, and until then
// its calls succeed. Both would hide the fault.
#pragma once

#include "launches/launch_log_layout.h"
#include "process/contexts.h"

namespace hostcall {

// The memory that the companion finds a dump in. Negative without --exact.
int dump_descriptor();

// Before the driver starts, and loads the library that makes dumps.
void keep_debugger_at_exit();

// Once the driver has started, and before it has a context.
void set_up_dumps();

// Whether the program's own dumps may let the device run past a fault.
bool has_own_dumps();

// A dump freezes the progress in these logs, as it was at the fault.
void add_dumped_log(LogMemory& log, CUcontext context, CUstream own_stream);
void remove_dumped_log(LogMemory& log);

// The dumps so far, or zero while the last may still hide a fault.
u64 dumps_over();

// For the log of a context that had no fault once so many dumps were `over`.
void unfreeze(LogMemory& log, u64 over);

// Whether a dump has begun whose fault the driver has not reported.
bool may_hide_fault();

// What a call in the current context would have returned with no dump. If one is under way, that
// waits for the driver to report the fault, which may be another context's.
int after_any_dump(int status);

}  // namespace hostcall
