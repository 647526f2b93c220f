// What the companion is given after a fault. companion/fault_report.py reads it.
#pragma once

#include <hostcall/layout.h>

namespace hostcall {

// What NVIDIA's kernel driver has said of the process's fault, in the GPU's own numbers.
struct DriverFault {
  u32 is_read, is_page_fault;
  u32 warp_error, address_error;  // of the first multiprocessor that has one
  u64 instruction, address;       // of that error
  u32 has_page, access;           // of the memory management unit's first fault
  u64 page;
};

// It begins the report of a context.
struct FaultHead {
  DriverFault fault;
  u64 stack_limit;
};

constexpr u64 from_library = ~0ull;

// One follows for each kernel that was asked for, with its symbol, the offset and size of each of
// its parameters, and its arguments.
struct UnfinishedKernel {
  u64 number;
  u64 defined_at;  // zero unless it is a graph's
  u64 function;    // the driver's handle
  u64 line_table;  // the companion's number for its module's image, or `from_library`
  u32 shared_bytes, symbol_bytes, parameters, argument_bytes;
};

}  // namespace hostcall
