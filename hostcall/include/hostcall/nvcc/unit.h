// What a translation unit from `hostcall nvcc` tells the stub. Programs outlive releases, so this
// and the stub's exported functions may only grow.
#pragma once

struct HostcallUnit {
  unsigned layout;     // of the runtime that is in it
  const void* anchor;  // as the CUDA runtime knows it: see instrument/splice.py. Null: not served.
  int (*current_device)(int* device);
  int (*locate)(void** address, const void* anchor);
};
