// What the companion is given after a fault. companion/fault_report.py reads it.
#pragma once

#include <hostcall/layout.h>

#include "launches/launch_log_layout.h"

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
  u64 stack_limit, may_read_memory;
};

constexpr u64 from_library = ~0ull;

// One follows for each kernel that was asked for, with its symbol, the offset and size of each of
// its parameters, and its arguments.
struct UnfinishedKernel {
  u64 number;
  u64 defined_at;             // zero unless it is a graph's
  u64 function;               // the driver's handle
  u64 image;                  // the companion's number for that of its module, or `from_library`
  Shape shape;                // of a graph's. The launch log has that of any other.
  std::array<u8, 3> cluster;  // zeros if the launch gives no size
  u8 is_cooperative;
  u8 has_arguments;  // they are known, though there may be none
  u32 static_shared, dynamic_shared, symbol_bytes, parameters, argument_bytes;
};

// A driver allocation that another process can open. Whoever has the handle can read it.
struct ExportedBlock {
  u64 address, size;
  char handle[64];
};

}  // namespace hostcall
