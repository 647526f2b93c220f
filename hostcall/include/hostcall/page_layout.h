// What the daemon sends a client with the text of a page of output.
#pragma once

#include "layout.h"

namespace hostcall {

// A call in a page.
struct Record {
  u64 time;
  u32 end;  // of its text
  u32 launch;
  u32 block_x;
  u16 block_y, block_z;
  u16 thread[3];
  u16 site;
};
static_assert(sizeof(Record) == 32);

}  // namespace hostcall
