// Failures: every thread is counted, and only a few are described.
#pragma once

#include "print.h"

namespace hostcall {

constexpr u64 described_threads = 8;  // as many as a report shows

// Null if the table is full.
HOSTCALL_INLINE Tally* find_tally(Context& context, u64 key) {
  u32 start = u32(key * 0x9e3779b97f4a7c15ull >> 40);
  HOSTCALL_ROLLED
  for (u32 i = 0; i < tally_slots; i++) {
    Tally* tally = &context.tallies[(start + i) % tally_slots];
    u64 found = load(&tally->key);
    if (!found) found = compare_swap(&tally->key, 0, key);
    if (!found || found == key) return tally;
  }
  return nullptr;
}

// Counts the calling thread as failed. A frame goes out for the first few, and then each time the
// count passes a power of two, so a flood at one site cannot fill the ring. The line is part of the
// key because compilers merge the calls of neighbouring asserts.
HOSTCALL_OUTLINE void report_failure(Context& context, FailureKind kind, u32 site, u32 line,
                                     const char* format, const void* arguments) {
  Ring& ring = context.rings[failure_ring];
  u32 cause = u32(kind) | line << 8;
  u64 key = 1ull << 63 | u64(site) << 32 | cause;
  Group group = group_by(key).sharing(reinterpret_cast<u64>(format));
  u64 before = refused;
  if (group.rank() == 0) {
    fetch_add(&context.failures, group.size());
    if (Tally* tally = find_tally(context, key))
      before = fetch_add(&tally->count, group.size());
    else
      fetch_add(&ring.dropped, group.size());
  }
  before = group.from_leader(before);
  u64 after = before + group.size();
  if (before == refused || (before >= described_threads && (before ^ after) < before)) return;
  Failure failure{cause, u32(after), u32(after >> 32)};
  write_message(ring, group, site, format, static_cast<const char*>(arguments), &failure);
}

// `values` is the line, the number of arguments, and then those.
HOSTCALL_INLINE void report_check(Context& context, u32 site, const char* format,
                                  const void* values) {
  auto* words = static_cast<const u32*>(values);
  report_failure(context, FailureKind::check, site, words[0], format,
                 words[1] ? words + 2 : nullptr);
}

// `values` is the index and the size.
HOSTCALL_INLINE void report_bounds(Context& context, u32 site, const void* values) {
  report_failure(context, FailureKind::bounds, site, 0, "index %lld is outside a span of %lld",
                 values);
}

// How long a kernel goes on after a fatal failure, so that other threads can be counted.
constexpr u64 counting_quiet = 10000000, counting_limit = 250000000;

// For the one thread that ends the kernel. The context is unreadable afterwards, so the counts
// must leave now.
HOSTCALL_INLINE void send_last_counts(Context& context) {
  constexpr u64 step = 100000;
  for (u64 seen = 0, quiet = 0, total = 0; quiet < counting_quiet && total < counting_limit;) {
    u64 before = now();
    nap(step);
    // While another process has the GPU, the clock runs and no thread can count itself.
    u64 slept = now() - before < 2 * step ? now() - before : 2 * step;
    u64 failures = load(&context.failures);
    quiet = failures == seen ? quiet + slept : 0;
    seen = failures, total += slept;
  }
  HOSTCALL_ROLLED
  for (Tally& tally : context.tallies) {
    u64 key = load(&tally.key);
    if (!key) continue;
    u64 count = load(&tally.count);
    Frame frame = open_frame(context.rings[failure_ring], Group{1u << lane()}, FrameKind::failure,
                             u16(key >> 32), head_units + 1, 0);
    if (frame) frame.put(head_units, u32(key), u32(count), u32(count >> 32));
  }
}

}  // namespace hostcall
