// Keeping the process's HostState.
#pragma once

#include <functional>
#include <string>

#include "hangs/host_state_layout.h"
#include "stacks/stacks.h"

namespace hostcall {

// For a thread of the program that is not in a hook.
void change_host_state(const std::function<void(HostState&)>& change);

// The calling thread has begun one, with that kernel of NCCL's or with none. Hold no lock.
void note_collective(const std::string& kernel, const Stack& stack);

}  // namespace hostcall
