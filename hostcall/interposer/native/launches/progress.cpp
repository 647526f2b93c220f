#include "launches/progress.h"

#include "faults/stream_poller.h"

namespace hostcall {
namespace {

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
  backlog.finish(end, context.spare_events);
}

// A stream's events finish in order, and a query takes a microsecond or two and the driver's lock.
// So it searches in growing steps, from the end where the stream was the last time.
int poll_stream(ContextKey key, Stream& stream) {
  Lock lock(process().mutex);
  WatchedContext* context = process().find(key);
  if (!context) return 0;
  Backlog& backlog = stream.backlog;
  u64 low = first_not_passed(*context->log, backlog), high = backlog.end();
  int error = 0;
  for (u64 turn = 0; low < high && !error; turn++) {
    u64 step = std::min(u64(1) << std::min<u64>(turn - !!turn, 32), (high - low + 1) / 2);
    u64 tried = stream.keeps_up ? high - step : low + step - 1, index = tried;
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
  stream.keeps_up = low - backlog.first() > backlog.end() - low;
  // After a dump the device runs on, and what it finishes then may be the launch that faulted.
  if ((context = process().find(key)) && !(context->log->memory().flags & LogMemory::frozen))
    finish(*context, stream, low);
  return error;
}

[[gnu::cold, gnu::noinline]] void list_as_busy(WatchedContext& context,
                                               const std::shared_ptr<Stream>& stream) {
  context.busy_streams.push_back(stream);
  stream->is_listed = true;
  wake_stream_poller();
}

}  // namespace

Turn::Turn(WatchedContext& context, const StreamPlace& place, Lock& lock)
    : stream(context.stream(place)),
      has_met_fault(context.has_met_fault),
      writer_(context.writer),
      key_(context.key),
      to_enter_(place.to_enter()),
      lock_(lock) {
  if (stream->is_taken) await_stream();
  stream->is_taken = true;
}

Turn::~Turn() {
  if (!lock_) [[unlikely]]
    lock_.lock();
  stream->is_taken = false;
  if (stream->waiting) [[unlikely]]
    stream->is_free.notify_all();
}

[[gnu::cold, gnu::noinline]] void Turn::await_stream() {
  NoCancellation no_cancellation;
  stream->waiting++;
  stream->is_free.wait(lock_, [&] { return !stream->is_taken; });
  stream->waiting--;
}

Unfinished& Turn::add(WatchedContext& context, Unfinished::Kind kind, u32 size) {
  if (!stream->is_listed) list_as_busy(context, stream);
  return stream->backlog.add(kind, size);
}

CUevent Turn::spare_event(WatchedContext& context) {
  if (context.spare_events.empty()) return nullptr;
  CUevent event = context.spare_events.back();
  context.spare_events.pop_back();
  // It is the driver's own object, which the launch gives time to come into the cache.
  for (int line = 0; line < 3; line++)
    __builtin_prefetch(reinterpret_cast<char*>(event) + 64 * line, 1);
  return event;
}

// In a green context's primary one, since any of its streams may get it later.
[[gnu::cold, gnu::noinline]] int Turn::create(CUevent& event) {
  InContext primary(key_.handle);
  return DRIVER(cuEventCreate)(&event, CU_EVENT_DISABLE_TIMING);
}

void Turn::record(CUevent& event) {
  int status = event ? 0 : create(event);
  InContext in(to_enter_);
  if (!status && (status = DRIVER(cuEventRecord)(event, stream->place.handle))) [[unlikely]]
    DRIVER(cuEventDestroy)(event);
  if (status) [[unlikely]] {
    event = nullptr;
    has_met_fault |= is_fault(status);
  }
}

[[gnu::cold, gnu::noinline]] bool Turn::mark(u16 slot, u64 progress) {
  InContext in(to_enter_);
  int status = writer_.mark(*stream, slot, progress);
  has_met_fault |= is_fault(status);
  return !status;
}

[[gnu::cold, gnu::noinline]] void Turn::stamp(size_t offset, u64 number) {
  InContext in(to_enter_);
  writer_.stamp(*stream, offset, number);
}

void Turn::attach(WatchedContext& context, u64 index, CUevent event) {
  context.has_met_fault |= has_met_fault;
  if (Unfinished* piece = stream->backlog.at(index)) [[likely]]
    piece->event = event;
  else if (event)
    context.spare_events.push_back(event);
}

int poll_context(ContextKey key) {
  auto began = std::chrono::steady_clock::now();
  Lock lock(process().mutex);
  WatchedContext* context = process().find(key);
  if (!context) return 0;
  std::erase_if(context->busy_streams,
                [](auto& stream) { return !(stream->is_listed = !stream->backlog.empty()); });
  auto streams = context->busy_streams;
  lock.unlock();
  int error = 0;
  for (auto& stream : streams)
    if (int status = poll_stream(key, *stream); status && !is_fault(error)) error = status;
  lock.lock();
  if (!error && (context = process().find(key))) context->polled_at = began;
  return error;
}

[[gnu::cold, gnu::noinline]] void free_slots(const StreamPlace& place) {
  std::lock_guard querying(process().querying);
  InContext in(place.to_enter());
  RelaxedCapture relaxed;
  poll_context(place.context);
}

}  // namespace hostcall
