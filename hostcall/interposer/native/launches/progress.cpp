#include "launches/progress.h"

#include "faults/stream_poller.h"

namespace hostcall {
namespace {

// Few enough that the events and arguments in use stay in the cache, while the GPU keeps up.
constexpr u32 pieces_between_polls = 32;
// Far more than a stream can queue. Only one whose events cannot be recorded gets there.
constexpr u64 longest_backlog = 1 << 16;

// The index of the first piece that the slots do not show to be done, as after a wait or a mark.
u64 first_not_passed(LaunchLog& log, Backlog& backlog) {
  u64 first = std::max(backlog.first() + longest_backlog, backlog.end()) - longest_backlog;
  for (u64 index = first; Unfinished* piece = backlog.at(index++);) {
    if (!piece->is_launch() || piece->slot == no_slot) continue;
    if (piece->progress > log.slots()[piece->slot].progress()) break;
    first = index;
  }
  return first;
}

void finish(WatchedContext& context, Stream& stream, u64 end) {
  Backlog& backlog = stream.backlog;
  for (u64 index = end; index > backlog.first();)
    if (Unfinished& piece = *backlog.at(--index); piece.progress) {
      context.log->advance(stream.place.id, piece.slot, piece.progress);
      if (piece.is_launch()) break;
    }
  backlog.finish(std::max(end, first_not_passed(*context.log, backlog)), context.spare_events);
}

// On a thread of the program, whose queries would spoil any capture in global mode.
template <class Poll>
void poll_if_free(CUcontext to_enter, Poll poll) {
  std::unique_lock querying(process().querying, std::try_to_lock);
  if (!querying) return;
  InContext in(to_enter);
  RelaxedCapture relaxed;
  poll();
}

}  // namespace

Turn::Turn(WatchedContext& context, const StreamPlace& place, Lock& lock)
    : stream(context.stream(place)),
      has_met_fault(context.has_met_fault),
      writer_(context.writer),
      key_(context.key),
      to_enter_(place.to_enter()),
      turn_(stream->turn, std::try_to_lock) {
  if (turn_) return;
  lock.unlock();
  turn_.lock();
  lock.lock();
}

Unfinished& Turn::add(WatchedContext& context, Unfinished::Kind kind, u32 size) {
  if (!stream->is_listed) {
    context.busy_streams.push_back(stream);
    stream->is_listed = true;
    wake_stream_poller();
  }
  stream->since_poll++;
  return stream->backlog.add(kind, size);
}

CUevent Turn::spare_event(WatchedContext& context) {
  if (context.spare_events.empty()) return nullptr;
  CUevent event = context.spare_events.back();
  context.spare_events.pop_back();
  __builtin_prefetch(event,
                     1);  // it is the driver's own object, which the launch gives time to come
  return event;
}

void Turn::record(CUevent& event) {
  InContext in(to_enter_);
  int status = event ? 0 : DRIVER(cuEventCreate)(&event, CU_EVENT_DISABLE_TIMING);
  if (!status && (status = DRIVER(cuEventRecord)(event, stream->place.handle)))
    DRIVER(cuEventDestroy)(event);
  if (status) event = nullptr;
  has_met_fault |= is_fault(status);
}

bool Turn::mark(u16 slot, u64 progress) {
  InContext in(to_enter_);
  int status = writer_.mark(*stream, slot, progress);
  has_met_fault |= is_fault(status);
  return !status;
}

void Turn::stamp(size_t offset, u64 number) {
  InContext in(to_enter_);
  writer_.stamp(*stream, offset, number);
}

void Turn::attach(WatchedContext& context, u64 index, CUevent event) {
  if (Unfinished* piece = stream->backlog.at(index))
    piece->event = event;
  else if (event)
    context.spare_events.push_back(event);
}

void Turn::end(Lock& lock) {
  if (WatchedContext* found = context()) found->has_met_fault |= has_met_fault;
  bool is_due = stream->since_poll >= pieces_between_polls;
  turn_.unlock();
  lock.unlock();
  if (!is_due) return;
  poll_if_free(to_enter_, [&] {
    poll_stream(key_, *stream);
    std::lock_guard again(process().mutex);
    u64 first = stream->backlog.first();
    if (std::exchange(stream->first_at_poll, first) == first)
      stream->polls_in_vain++;
    else
      stream->polls_in_vain = 0;
    stream->since_poll = 0;
    stream->was_polled = true;
  });
}

// A stream's events finish in order, so this halves the range. It tries the last first, and then
// the first: most streams have either caught up or not moved.
int poll_stream(ContextKey key, Stream& stream) {
  Lock lock(process().mutex);
  Backlog& backlog = stream.backlog;
  u64 low = backlog.first(), high = backlog.end();
  int error = 0;
  for (int turn = 0; low < high && !error && process().find(key); turn++) {
    u64 tried = turn == 0 ? high - 1 : turn == 1 ? low : (low + high) / 2, index = tried;
    while (index < high && !backlog.at(index)->event) index++;
    int status = CUDA_ERROR_NOT_READY;
    if (index < high) {
      CUevent event = backlog.at(index)->event;
      lock.unlock();
      status = DRIVER(cuEventQuery)(event);
      lock.lock();
    }
    if (!status)
      low = index + 1;
    else if (status == CUDA_ERROR_NOT_READY)
      high = tried;
    else
      error = status;
  }
  // After a dump the device runs on, and what it finishes then may be the launch that faulted.
  WatchedContext* context = process().find(key);
  if (context && !(context->log->memory().flags & LogMemory::frozen)) finish(*context, stream, low);
  return error;
}

int poll_context(ContextKey key, bool skips_polled) {
  std::vector<std::shared_ptr<Stream>> streams;
  if (std::lock_guard lock(process().mutex); WatchedContext* context = process().find(key)) {
    std::erase_if(context->busy_streams,
                  [](auto& stream) { return !(stream->is_listed = !stream->backlog.empty()); });
    for (auto& stream : context->busy_streams)
      if (!std::exchange(stream->was_polled, false) || !skips_polled) streams.push_back(stream);
  }
  int error = 0;
  for (auto& stream : streams)
    if (int status = poll_stream(key, *stream); status && !is_fault(error)) error = status;
  return error;
}

void free_slots(const StreamPlace& place) {
  std::lock_guard querying(process().querying);
  InContext in(place.to_enter());
  RelaxedCapture relaxed;
  poll_context(place.context);
}

}  // namespace hostcall
