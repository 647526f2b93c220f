#include "launches/marks.h"

#include <cstdlib>

namespace hostcall {
namespace {

// A launch's marks take 1 to 4 us. So a program pays under half a percent for those that it need
// not have, after a start that covers all of a short one.
constexpr u64 nanoseconds_to_earn_marks = 1'000'000;
constexpr u64 most_saved = 1024;
constexpr u32 launches_to_stand_still = 64;

}  // namespace

bool is_exact() {
  static const bool is = std::getenv("HOSTCALL_EXACT");
  return is;
}

bool Stream::stands_still(const StreamSlot& slot) {
  if (++since_seen < launches_to_stand_still) return false;
  if (u64 done = slot.done(); std::exchange(done_when_seen, done) != done) since_seen = 0;
  return since_seen;
}

MarkPlan MarkBudget::plan(Stream& stream, const MarkedWork& work, u64 time) {
  // The default stream and the blocking ones wait for each other, and no call shows that.
  bool held = std::exchange(stream.may_be_held, false);
  held |= std::exchange(last_stream_, stream.place.id) != stream.place.id;
  bool certain = is_exact() || work.always_certain || is_new(work.key) ||
                 (!work.is_behind_still_stream && affords(time));

  MarkPlan plan{};
  u32 most_unmarked = work.precedes_overlap ? most_candidates / 2 : most_candidates;
  if (is_exact() || !work.overlaps)
    plan.before = certain ? stream.unmarked || held : stream.unmarked >= most_unmarked;
  u32 unmarked = plan.before ? 1 : stream.unmarked + 1;
  plan.after = is_exact() || (!work.precedes_overlap && (certain || unmarked >= most_candidates));
  plan.flags = (stream.unmarked ? 0 : LogRecord::after_mark) | (held ? LogRecord::may_be_held : 0) |
               (plan.before ? LogRecord::has_entry_mark : 0);
  if (!plan.after) plan.flags |= LogRecord::no_mark_after;
  if (!stream.place.can_be_queried) plan.flags |= LogRecord::cannot_be_asked;
  return plan;
}

bool MarkBudget::is_new(u64 key) {
  return std::exchange(seen_[key % seen_.size()], key >> 32) != key >> 32;
}

bool MarkBudget::affords(u64 time) {
  spent_until_ = std::clamp(spent_until_, time - most_saved * nanoseconds_to_earn_marks, time);
  if (time - spent_until_ < nanoseconds_to_earn_marks) return false;
  spent_until_ += nanoseconds_to_earn_marks;
  return true;
}

int MarkWriter::mark(const Stream& stream, u16 slot, u64 progress) const {
  if (!log || slot == no_slot) return CUDA_ERROR_NOT_SUPPORTED;
  CUdeviceptr word =
      log + offsetof(LogMemory, slots) + slot * sizeof(StreamSlot) + offsetof(StreamSlot, marked);
  if (!is_exact()) return DRIVER(cuStreamWriteValue64)(stream.place.handle, word, progress, 0);

  // After a dump the device runs on for a while, which it would not have done. The wait stops it.
  CUstreamBatchMemOpParams steps[2] = {};
  steps[0].writeValue.operation = CU_STREAM_MEM_OP_WRITE_VALUE_64;
  steps[0].writeValue.address = word;
  steps[0].writeValue.value64 = progress;
  steps[1].waitValue.operation = CU_STREAM_MEM_OP_WAIT_VALUE_32;
  steps[1].waitValue.address = log + offsetof(LogMemory, barred);
  steps[1].waitValue.flags = CU_STREAM_WAIT_VALUE_EQ;
  return DRIVER(cuStreamBatchMemOp)(stream.place.handle, 2, steps, 0);
}

void MarkWriter::stamp(const Stream& stream, size_t offset, u64 number) const {
  CUdeviceptr address = log + offset;
  void* arguments[] = {&address, &number};
  if (!log) return;
  DRIVER(cuLaunchKernel)(stamp_kernel, 1, 1, 1, 1, 1, 1, 0, stream.place.handle, arguments,
                         nullptr);
}

}  // namespace hostcall
