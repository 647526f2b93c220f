// What the code that hostcall/instrument writes must agree on with runtime.cu and precompiled.cu.
#pragma once

#include "layout.h"

namespace hostcall {

// In each row of __hostcall_running.
constexpr u32 running_slots = 64;

// What the pass says of a fatal failure. With `at_site`, its own line is not the user's.
enum FatalFlags : u32 { may_exit = 1, at_site = 2 };

// The functions that have a trampoline, by their symbols.
enum class Trampoline { vprintf, __assertfail, malloc, free, __cuda_syscall_aligned_malloc };

// The last instruction of a function in an image with trampolines.
struct alignas(16) Tag {
  u64 magic;
  u32 place, control;
};
constexpr u64 tag_magic = 0x67617468'00007918;  // its low half makes it a NOP

}  // namespace hostcall
