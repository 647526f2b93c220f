// Failures: every thread is counted, and only a few are described.
#pragma once

#include "print.h"

namespace hostcall {

constexpr u64 described_threads = 8;  // as many as a report shows

constexpr u64 message_bits = 0x7fffull << 48;  // of a key

// Null if the table is full. If another message has the key's cause, the key gets a new one.
HOSTCALL_INLINE Tally* find_tally(Context& context, u64& key) {
  HOSTCALL_ROLLED
  for (u32 i = 0, others = 0; i < tally_slots; i++) {
    u32 slot = (u32((key & ~message_bits) * 0x9e3779b97f4a7c15ull >> 40) + i) % tally_slots;
    u32 bit = slot / tallies_per_bit;
    Tally* tally = &context.tallies[slot];
    u64 found = load(&tally->key);
    if (!found) found = compare_swap(&tally->key, 0, key);
    if (!found) fetch_or(&context.used_tallies[bit / 64], 1ull << bit % 64);
    if (!found || found == key) return tally;
    if ((found ^ key) & ~message_bits) continue;
    if (++others == 128) return tally;
    key = (key & ~0xff000000ull) | other_message | others << 24;
    i = -1;
  }
  return nullptr;
}

// Counts the calling thread as failed. An assert's `arguments` begin with its message.
// A frame goes out for the first few, and then each time the
// count passes a power of two, so a flood at one site cannot fill the ring. The line is part of the
// key because compilers merge the calls of neighbouring asserts.
HOSTCALL_OUTLINE void report_failure(Context& context, FailureKind kind, u32 site, u32 line,
                                     const char* format, const void* arguments) {
  Ring& ring = context.rings[failure_ring];
  u64 key = 1ull << 63 | u64(site) << 32 | u32(kind) | line << 8;
  if (kind == FailureKind::assertion && line < 1 << 16)  // its first argument is its message
    key |= *static_cast<const u64*>(arguments) * 0x9e3779b97f4a7c15ull >> 1 & message_bits;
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
  u32 cause = group.from_leader(u32(key));
  u64 after = before + group.size();
  if (before == refused || (before >= described_threads && (before ^ after) < before)) return;
  Failure failure{cause, u32(after), u32(after >> 32)};
  if (group.rank() == 0) fetch_add(&context.failure_writers, 1);
  write_message(ring, group, site, format, static_cast<const char*>(arguments), &failure);
  sync_lanes(group.lanes);
  if (group.rank() == 0) {
    fence_system();
    fetch_add(&context.failure_writers, -1ull);
  }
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

// How long a kernel goes on after a fatal failure, in nanoseconds. Other threads can count
// themselves until none has failed or printed for `counting_quiet`, within `counting_window`. That
// is short because, on a GPU that several processes share, the driver can miss a trap that comes
// more than about 0.1 ms after the GPU took up the work. Only a failure's own frame is waited for
// longer.
constexpr u64 counting_quiet = 20000, counting_window = 60000, counting_limit = 250000000;

HOSTCALL_INLINE void await_other_failures(Context& context) {
  constexpr u64 step = 2000, longest_step = 5000;
  HOSTCALL_ROLLED
  for (u64 seen = 0, quiet = 0, total = 0, last = now(); total < counting_limit;) {
    nap(step);
    u64 activity = load(&context.failures) + load(&context.rings[print_ring].head);
    // While another process has the GPU, the clock runs and no thread can count itself.
    u64 time = now();
    u64 passed = time - last < longest_step ? time - last : longest_step;
    quiet = activity == seen ? quiet + passed : 0;
    seen = activity;
    last = time;
    total += passed;
    if ((quiet >= counting_quiet || total >= counting_window) && !load(&context.failure_writers))
      return;
  }
}

HOSTCALL_INLINE void send_count(Context& context, Tally& tally) {
  u64 key = load(&tally.key);
  if (!key) return;
  u64 count = load(&tally.count);
  Frame frame = open_frame(context.rings[failure_ring], Group{1u << lane()}, FrameKind::failure,
                           u16(key >> 32), head_units + 1, 0);
  if (frame) frame.put(head_units, u32(key), u32(count), u32(count >> 32));
}

// Sends the final tallies, from the one thread that ends the kernel: device memory is unreadable
// afterwards. Reading every tally would take a millisecond.
HOSTCALL_INLINE void send_last_counts(Context& context) {
  await_other_failures(context);
  HOSTCALL_ROLLED
  for (u32 word = 0; word < sizeof context.used_tallies / sizeof(u64); word++) {
    HOSTCALL_ROLLED
    for (u64 bits = load(&context.used_tallies[word]); bits; bits &= bits - 1) {
      Tally* first = &context.tallies[(word * 64 + lowest_bit64(bits)) * tallies_per_bit];
      HOSTCALL_ROLLED
      for (u32 i = 0; i < tallies_per_bit; i++) send_count(context, first[i]);
    }
  }
}

}  // namespace hostcall
