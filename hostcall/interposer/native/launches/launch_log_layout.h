// The launch log's memory. hostcall/wire/layouts/launch_log.py says what its parts mean.
#pragma once

#include <hostcall/layout.h>

#include <algorithm>
#include <array>
#include <atomic>

namespace hostcall {

constexpr u64 log_records = 1 << 14, log_stamps = 1 << 13, log_text_bytes = 1 << 21;
constexpr u16 most_slots = 256, no_slot = 0xffff;
constexpr u32 most_kept = 8;          // of a stream's unfinished launches that the ring has lost
constexpr u64 kept_ahead = 2048;      // records that may be written while a reader copies the log
constexpr size_t most_listed = 8192;  // the later kernels of a larger graph have no names

// The size of a launch's grid and of its blocks.
struct Shape {
  std::array<u32, 3> grid, block;
};

// A kernel in a graph's text.
struct GridInText {
  u32 name;
  Shape shape;
};

struct LogRecord {
  enum Kind : u8 { launched, replayed };
  enum Flags : u8 {
    refused = 1,
    after_mark = 2,  // a mark follows its stream's launch before it
    has_entry_mark = 4,
    may_be_held = 8,       // its stream may have a wait or a copy before it
    no_mark_after = 16,    // and no event
    cannot_be_asked = 32,  // whether its stream is idle
    after_event = 64,      // one follows that launch, and this one does not ask to overlap it
    has_entry_event = 128
  };

  u64 number, time, stream;
  u8 kind, flags;
  u16 slot;
  u32 kernel, stack, kernels;
  Shape shape;

  u64 last() const { return number + kernels - 1; }
};

// How far a stream has come.
struct alignas(64) StreamSlot {
  u64 stream, last;
  std::atomic<u64> marked;  // by the device
  u64 waited;               // by the host, after a wait or from an event
  u64 frozen, moved_at, lost, kept_count;
  LogRecord kept[most_kept];

  static u64 reached(u64 launch) { return 2 * launch; }
  static u64 passed(u64 launch) { return 2 * launch + 1; }
  u64 progress() const { return std::max<u64>({marked, waited, passed(0)}); }
  u64 done() const { return (progress() - 1) / 2; }
  bool is_busy() const { return last > done(); }
};

struct alignas(16) Stamp {
  enum Flags : u32 { shares_previous = 1, is_void = 2 };

  u32 check, grid_id;  // these three by the device
  u64 time;
  u64 number, stream, graph;
  u32 kernel, flags;
};

struct LogMemory {
  enum Flags : u64 {
    frozen = 1,  // by a dump, so the slots have their progress as it was at the fault
    runs_past_faults = 2,
    ended_idle = 4,            // the daemon sets it, in the copy that it stores
    lacks_work = 8,            // the context may run kernels that are not in it
    caught = 16,               // its events were polled after the GPU had stopped for a fault
    shares_faults = 32,        // with the other clients of an MPS server
    copy_may_have_failed = 64  // or a memset
  };

  alignas(64) std::atomic<u64> records;  // each count is raised after what it covers is written
  std::atomic<u64> text_end, stamp_count, flags;
  std::atomic<u64> barred;             // while it is not zero, no stream passes a mark of `--exact`
  std::atomic<u64> busy_with_no_slot;  // streams, plus one
  u64 saved_at;    // the daemon sets it, in a copy that it stores while the job runs
  u64 copy_stack;  // of the copy or memset that may have failed: a position in the text, plus one
  StreamSlot slots[most_slots];
  Stamp stamps[log_stamps];
  LogRecord ring[log_records];
  char text[log_text_bytes];
};
static_assert(sizeof(LogRecord) == 64 && sizeof(StreamSlot) == 576 && sizeof(Stamp) == 48,
              "the store has these");

}  // namespace hostcall
