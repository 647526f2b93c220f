// Writing a context's launch log. hostcall/wire/layouts/launch_log.py reads it.
#pragma once

#include <map>
#include <span>
#include <string>

#include "launches/kernel.h"
#include "process/clock.h"
#include "stacks/texts.h"

namespace hostcall {

// A kernel with the shape that it is launched in.
struct Grid {
  Kernel* kernel;
  Shape shape;
};

// For one thread at a time.
class LaunchLog {
 public:
  explicit LaunchLog(void* memory)
      : memory_(static_cast<LogMemory*>(memory)), texts_(memory_->text, memory_->text_end) {
    memory_->busy_with_no_slot = 1;
  }

  LogMemory& memory() { return *memory_; }
  u64 launches() const { return launches_; }

  // What has been written is good for new records until the log has had too much text since.
  bool is_good(Written written) { return renew_texts(), written.generation == generation_; }
  bool has(const Stack& stack) { return renew_texts(), texts_.find(stack); }
  Written write(const Stack& stack);

  // Each adds a record of that stream, slot and flags, and returns its index. Each kernel of a
  // graph has a number, and all share a record.
  struct Entry {
    u64 stream;
    u16 slot;
    u8 flags;
    u32 stack;  // a position in the text
  };
  u64 add_launch(const Entry& entry, Kernel& kernel, const Shape& shape);
  u64 add_replay(const Entry& entry, std::span<const Grid> grids, Written& list);

  // Null if it has been overwritten.
  LogRecord* record(u64 index);

  // The first `launches` are done, as far as they were in that stream.
  void add_wait(u64 stream, u64 launches);
  static constexpr u64 all_streams = ~0ull;
  // An event has shown that progress, of a launch that was given that slot.
  void advance(u64 stream, u16 slot, u64 progress);

  // Whether that slot is still the stream's.
  bool has_slot(u64 stream, u16 slot) const {
    return slot != no_slot && memory_->slots[slot].stream == stream;
  }
  u16 take_slot(u64 stream);  // `no_slot` if all are busy
  bool is_full() { return slots_used_ == most_slots && are_all_busy(); }
  bool is_busy() {
    return !with_no_slot_.empty() || std::ranges::any_of(slots(), &StreamSlot::is_busy);
  }
  void retire_slot(u64 stream);  // a new stream may get the same handle
  std::span<StreamSlot> slots() { return {memory_->slots, slots_used_}; }

  // For a launch that has just been added. Returns where in the log the stamp is.
  size_t add_stamp(u64 number, u64 stream, u64 graph, Kernel& kernel, u32 flags);
  void void_stamp(size_t offset);

 private:
  u64 add(const Entry& entry, LogRecord::Kind kind, u32 kernel, u32 kernels, const Shape& shape);
  bool are_all_busy();
  void add_with_no_slot(u64 stream, u64 last);
  void keep_unfinished(std::span<const LogRecord> records);
  void keep_if_unfinished(const LogRecord& record);
  void renew_texts() {
    u64 generation = 1 + memory_->text_end / (log_text_bytes / 2);
    if (std::exchange(generation_, generation) != generation) texts_.forget();
  }
  u32 position_of(Kernel& kernel);

  LogMemory* memory_;
  u64 launches_ = 0;
  size_t slots_used_ = 0;
  // What is written stays good for half a lap of the text. Then it is all written anew as needed.
  u64 generation_ = 1;
  std::map<u64, u64> with_no_slot_;  // the streams that may be busy, each with its last launch
  Texts texts_;
};

}  // namespace hostcall
