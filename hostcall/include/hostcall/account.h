// What the daemon's ledger and the interposer's allocation table both count.
#pragma once

#include <algorithm>
#include <array>
#include <bit>

#include "layout.h"

namespace hostcall {

// Counts of mallocs, frees and bytes. Frees are charged to whoever allocated.
struct Account {
  u64 mallocs = 0, frees = 0, live_bytes = 0, peak_bytes = 0;

  void allocate(u64 count, u64 bytes) {
    mallocs += count;
    live_bytes += bytes;
    peak_bytes = std::max(peak_bytes, live_bytes);
  }
  void free(u64 count, u64 bytes) {
    frees += count;
    live_bytes -= bytes;
  }
};

// An account with a histogram.
struct SizedAccount : Account {
  std::array<u64, 41> sizes{};  // mallocs of more than half of 2^index bytes, up to that many

  static u64 size_class(u64 size) { return std::min<u64>(size ? std::bit_width(size - 1) : 0, 40); }
  void count_size(u64 size, u64 count = 1) { sizes[size_class(size)] += count; }
};

}  // namespace hostcall
