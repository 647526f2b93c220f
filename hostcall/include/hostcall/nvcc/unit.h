// What a translation unit from `hostcall nvcc` tells the interposer. Programs outlive releases, so
// this and the interposer's exported functions may only grow.
#pragma once

// One translation unit. instrument/splice.py says what its anchor is.
struct HostcallUnit {
  // A `layout` for a unit that only says so. Its anchor is then the file's name, with no quotes.
  enum { asserts_removed = 1 << 30 };

  unsigned layout;     // of the runtime that is in it
  const void* anchor;  // as the CUDA runtime knows it, or null if the unit is not instrumented
  int (*current_device)(int* device);
  int (*locate)(void** address, const void* anchor);
};
