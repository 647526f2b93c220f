#include "launch_log.h"

#include <time.h>

#include <algorithm>
#include <atomic>

namespace hostcall {
namespace {

constexpr u64 log_records = 1 << 14, text_bytes = 1 << 21;
constexpr u32 longest_text = 4096;
enum RecordKind : u32 { launched, refused, waited };
enum TextKind : u32 { plain_text, stack_text };

// A frame in a stack's text.
struct StoredFrame {
  u32 file, function, line, native;
};

}  // namespace

struct LaunchLog::Record {
  u64 number, time, stream;
  u32 kind, kernel, stack;
  Shape shape;
  u32 unused;
};

struct LaunchLog::Memory {
  alignas(64) std::atomic<u64> records;  // each count is raised after what it covers is written
  std::atomic<u64> text_end;
  alignas(64) Record ring[log_records];
  char text[text_bytes];
};

u64 LaunchLog::records() const { return memory_->records.load(std::memory_order_relaxed); }

u64 LaunchLog::now() {
  timespec time;
  clock_gettime(CLOCK_REALTIME, &time);
  return time.tv_sec * 1'000'000'000ull + time.tv_nsec;
}

void LaunchLog::add_launch(Kernel& kernel, const Shape& shape, u64 stream, u64 time,
                           const Stack& stack) {
  if (u64 generation = 1 + memory_->text_end / (text_bytes / 2); generation != generation_) {
    generation_ = generation;
    texts_.clear();
    stacks_.clear();
  }
  if (kernel.generation != generation_) {
    kernel.generation = generation_;
    kernel.position = position_of(kernel.name);
  }
  next_record() = {++launches_,        time,  stream, launched, kernel.position,
                   position_of(stack), shape, 0};
  publish();
  waited_.clear();
}

void LaunchLog::set_refused(u64 first, u64 end) {
  for (u64 at = first; at < end; at++)
    if (records() - at < log_records) memory_->ring[at % log_records].kind = refused;
}

void LaunchLog::add_wait(u64 stream, u64 launches) {
  if (!launches || std::ranges::count(waited_, stream)) return;  // as when a program polls
  if (launches == launches_) waited_.push_back(stream);
  next_record() = {launches, now(), stream, waited, 0, 0, {}, 0};
  publish();
}

LaunchLog::Record& LaunchLog::next_record() {
  static_assert(sizeof(Record) == 64);
  return memory_->ring[records() % log_records];
}

void LaunchLog::publish() { memory_->records.store(records() + 1, std::memory_order_release); }

u32 LaunchLog::position_of(const std::string& text) {
  auto [found, added] = texts_.try_emplace(text);
  if (added)
    found->second = add_text(text.data(), std::min<size_t>(text.size(), longest_text), plain_text);
  return found->second;
}

u32 LaunchLog::position_of(const Stack& stack) {
  auto [found, added] = stacks_.try_emplace(stack.key());
  if (!added) return found->second;
  std::vector<StoredFrame> stored;
  for (const NamedFrame& frame : stack.frames())
    stored.push_back(
        {position_of(frame.file), position_of(frame.function), frame.line, frame.native});
  return found->second = add_text(stored.data(), stored.size() * sizeof(StoredFrame), stack_text);
}

u32 LaunchLog::add_text(const void* bytes, u32 size, u32 kind) {
  u64 start = memory_->text_end, at = start;
  auto put = [&](const void* from, u32 count) {
    for (u32 i = 0; i < count; i++)
      memory_->text[at++ % text_bytes] = static_cast<const char*>(from)[i];
  };
  u32 head = size | kind << 16;
  put(&head, sizeof head);
  put(bytes, size);
  memory_->text_end = at;
  return u32(start);
}

}  // namespace hostcall
