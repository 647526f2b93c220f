// How a launch on the CPU backend has ended.
#pragma once

namespace hostcall::cpu {

enum class Outcome : int { done, assertion, trap, no_stacks };

}  // namespace hostcall::cpu
