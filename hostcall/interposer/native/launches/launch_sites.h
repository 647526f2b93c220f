// Finding a launch's kernel and stack, and waiting until it can be logged. Hold the process's
// mutex.
#pragma once

#include "launches/launching.h"

namespace hostcall {

// Null unless the site is known and its stream is free. The context may be null.
const LaunchSite* ready_site(WatchedContext* context, const Work& work, const StreamPlace& place,
                             const Stack& stack);

// Connects the kernel. If the launch `runs` now, it also writes the stack, and waits for a slot and
// a turn. Returns the context if the launch is to be logged.
WatchedContext* made_ready(LaunchSite& site, const Work& work, const StreamPlace& place,
                           const Stack& stack, bool runs, Lock& lock);

// Unwinds a stack that the log lacks. Returns the context if that is still watched.
WatchedContext* with_frames(WatchedContext* context, const Stack& stack, Lock& lock);

}  // namespace hostcall
