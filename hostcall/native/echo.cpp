#include "echo.h"

#include <hostcall/platform.h>

#include <thread>

namespace hostcall {
namespace {

using namespace std::chrono_literals;

constexpr u64 most_queued_bytes = 64 << 20;
constexpr auto longest_frame = 100ms;  // that a warp which is preempted may take to finish one

}  // namespace

Echo::Echo(Header& header, u32 shift, std::chrono::nanoseconds patience)
    : header_(header),
      ring_(&header, print_ring, shift),
      frame_units_(max_frame_units(shift)),
      patience_(patience) {}

void Echo::follow() {
  std::unique_lock lock(mutex_);
  for (auto active = Clock::now(); !has_stopped_;) {
    u64 tail = header_.echo.ring.tail;
    bool has_copied = copy_if_room();
    move_tail();
    if (has_copied || tail != header_.echo.ring.tail) active = Clock::now();
    if (has_copied) {
      lock.unlock();
      std::this_thread::yield();
      lock.lock();
    } else {
      auto pause = std::clamp<Clock::duration>((Clock::now() - active) / 64, 50us, 10ms);
      is_dozing_ = pause == 10ms;  // before the other flag is read, as set_device_idle has it
      if (is_dozing_ && is_device_idle_)
        pause = 250ms;
      else
        is_dozing_ = false;
      is_ending_.wait_for(lock, pause);
    }
  }
}

void Echo::set_device_idle(bool is_idle) {
  is_device_idle_ = is_idle;
  if (is_idle || !is_dozing_) return;
  std::lock_guard lock(mutex_);
  is_ending_.notify_all();
}

void Echo::stop() {
  std::lock_guard lock(mutex_);
  has_stopped_ = true;
  is_ending_.notify_all();
  has_batch_.notify_all();
}

u64 Echo::catch_up() {
  std::unique_lock lock(mutex_);
  if (has_stopped_) return queued_;
  u64 limit = place_.position + ring_.capacity();  // a kernel of another stream may go on
  copy_up_to(limit);
  if (state_of(header_) == JobState::context_dead && !std::exchange(has_swept_, true)) {
    for (std::optional<Torn> torn; place_.position < limit && !has_met_garbage_ &&
                                   (torn = ring_.torn_at(place_.position, limit));) {
      place_.position = torn->end;
      copy_up_to(limit);
    }
  } else if (std::exchange(caught_up_, place_.position) != place_.position ||
             ring_.written(place_.position)) {
    // A frame of another stream may be unfinished, with those that are wanted behind it.
    u64 wanted = has_met_garbage_ || has_swept_ ? 0 : end_of_frames_under_way();
    for (auto start = Clock::now();
         place_.position < wanted && Clock::now() - start < longest_frame;) {
      if (is_ending_.wait_for(lock, 20us, [&] { return has_stopped_; })) return queued_;
      copy_up_to(limit);
    }
  }
  return queued_;
}

bool Echo::await_batch() {
  std::unique_lock lock(mutex_);
  has_batch_.wait(lock, [&] { return has_stopped_ || !queue_.empty(); });
  return !queue_.empty();
}

bool Echo::show_batch(const std::function<void(std::string_view)>& write) {
  std::unique_lock lock(mutex_);
  if (queue_.empty()) return false;
  std::vector<u32> words = std::move(queue_.front());
  queue_.pop_front();
  queued_bytes_ -= words.size() * sizeof(u32);
  lock.unlock();

  struct Count {  // also if there is no memory for the text
    ~Count() { shown++; }
    std::atomic<u64>& shown;
  } count{shown_};
  BatchFormats batch_formats(formats);
  std::vector<u32> scratch;
  text_.truncate(0);
  for_each_frame(0, words, [&](StoredFrame& frame) {
    u32 site = frame.head.site(), found = 0;
    const Format& format = batch_formats.take(frame);
    for (u32 rank = 0, width = frame.row_width(); rank < frame.count(); rank++)
      found |= format.render(frame.row(rank, width, scratch), text_);
    if (found) {
      std::lock_guard again(mutex_);
      problems_[site] |= found;
    }
    if (text_.size() < 1 << 20) return true;
    write(text_.view());
    text_.truncate(0);
    return true;
  });
  write(text_.view());
  lock.lock();
  reader_moved_ = Clock::now();
  return true;
}

std::map<u32, u32> Echo::problems() {
  std::lock_guard lock(mutex_);
  return problems_;
}

bool Echo::copy_batch(bool keeps) {
  if (has_met_garbage_ || !ring_.written(place_.position)) return false;
  ring_.copy(copied_, place_, batch_words);
  has_met_garbage_ = copied_.garbage;
  if (copied_.end.position == place_.position) return false;
  if (keeps) {
    if (queue_.empty() && shown_ == queued_) reader_moved_ = Clock::now();
    auto frames = copied_.words().subspan(batch_head_words);
    queue_.emplace_back(frames.begin(), frames.end());
    queued_++;
    queued_bytes_ += frames.size_bytes();
    has_batch_.notify_one();
  } else {
    left_out_ += copied_.count;
  }
  place_ = copied_.end;
  records_ += copied_.count;
  return true;
}

// The reader may be waiting for the kernel to end, so the kernel must not wait for it for good.
bool Echo::copy_if_room() {
  bool has_room = queued_bytes_ < most_queued_bytes;
  return (has_room || Clock::now() - reader_moved_ > patience_) && copy_batch(has_room);
}

void Echo::copy_up_to(u64 limit) {
  while (place_.position < limit && copy_batch(true)) {
  }
}

u64 Echo::end_of_frames_under_way() const {
  u64 end = place_.position + frame_units_ + 1;
  while (end > place_.position && !ring_.written(end - 1)) end--;
  return end;
}

void Echo::move_tail() {
  EchoWords& words = header_.echo;
  u64 stored = load(&header_.rings[print_ring].tail), own = place_.position;
  if (std::exchange(daemons_tail_, stored) != stored || !has_unstored_)
    daemon_moved_ = Clock::now();
  has_unstored_ = stored < own;
  u64 tail = std::max(words.ring.tail, has_met_garbage_ ? stored : std::min(stored, own));
  bool is_full = own + frame_units_ > tail + ring_.capacity();
  if (is_full && Clock::now() - daemon_moved_ > patience_) {
    Skip& skip = words.skips[(words.skip_count + 1) % 2];
    store(&skip.position, tail = own);
    store(&skip.records, records_);
    store(&skip.dropped, place_.dropped);
    store(&words.skip_count, words.skip_count + 1);
  }
  if (tail != words.ring.tail) store(&words.ring.tail, tail);
}

bool is_plain(std::string_view text) {
  u8 has_other = 0;  // with no early exit, the compiler checks many bytes at once
  for (u8 c : text) has_other |= (c < ' ' || c > '~') & (c != '\t') & (c != '\n');
  return !has_other;
}

}  // namespace hostcall
