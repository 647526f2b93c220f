#include "launches/progress.h"

#include "faults/stream_poller.h"
#include "process/prefetch.h"

namespace hostcall {
namespace {

// Far more than a stream can queue. Only one whose events cannot be recorded gets there.
constexpr u64 longest_backlog = 1 << 16;

// The piece may have been dropped already, if a mark has followed it.
void give_event(WatchedContext& context, Stream& stream, u64 index, CUevent event) {
  if (Unfinished* piece = stream.backlog.at(index)) [[likely]]
    piece->event = event;
  else if (event)
    context.spare_events.push_back(event);
}

void attach_left_event(WatchedContext& context, Stream& stream) {
  CUevent event = stream.left_event.load(std::memory_order_acquire);
  if (!event) return;
  stream.left_event.store(nullptr, std::memory_order_relaxed);
  give_event(context, stream, stream.backlog.last(), event);
}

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
  attach_left_event(*context, stream);
  stream.was_queried = false;
  u64 low = first_not_passed(*context->log, backlog), high = backlog.end();
  int error = 0;
  for (u64 turn = 0; low < high && !error; turn++) {
    u64 step = std::min(u64(1) << std::min<u64>(turn - !!turn, 32), (high - low + 1) / 2);
    u64 tried = stream.keeps_up ? high - step : low + step - 1, index = tried;
    while (index < high && !backlog.at(index)->event) index++;
    int status = CUDA_ERROR_NOT_READY;
    if (index < high) {
      CUevent event = backlog.at(index)->event;
      stream.was_queried = true;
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

[[gnu::cold, gnu::noinline]] void list_as_busy(WatchedContext& context, Stream& stream) {
  context.busy_streams.push_back(context.stream(stream.place));
  stream.is_listed = true;
  wake_stream_poller();
}

}  // namespace

WatchedContext* await_turn(WatchedContext& given, const StreamPlace& place, Lock& lock) {
  WatchedContext* context = &given;
  while (context && context->stream(place)->turn.is_held()) {
    std::shared_ptr<Stream> stream = context->stream(place);
    lock.unlock();
    stream->turn.await();
    lock.lock();
    context = process().find(place.context);
  }
  return context;
}

Turn::Turn(WatchedContext& context, const StreamPlace& place)
    : stream(*context.stream(place)),
      has_met_fault(context.has_met_fault),
      writer_(context.writer),
      place_(place) {
  attach_left_event(context, stream);
  stream.turn.lock_unopposed();
}

Turn::~Turn() {
  stream.under_way.store(0, std::memory_order_release);
  stream.turn.unlock();
}

Unfinished& Turn::add(WatchedContext& context, Unfinished::Kind kind, u32 size) {
  if (!stream.is_listed) [[unlikely]]
    list_as_busy(context, stream);
  return stream.backlog.add(kind, size);
}

CUevent Turn::spare_event(WatchedContext& context) {
  if (context.spare_events.empty()) return nullptr;
  CUevent event = context.spare_events.back();
  context.spare_events.pop_back();
  // It is the driver's own object, which the launch gives time to come into the cache.
  for (int line = 0; line < 3; line++)
    prefetch_to_write(reinterpret_cast<char*>(event) + 64 * line);
  if (size_t left = context.spare_events.size(); left >= 8)  // the poller has written the next ones
    __builtin_prefetch(&context.spare_events[left - 8]);
  return event;
}

void Turn::record(CUevent& event) {
  if (!event || place_.is_elsewhere) [[unlikely]]
    return void(event = recorded_with_care(event));
  if (int status = DRIVER(cuEventRecord)(event, place_.handle)) [[unlikely]]
    give_up(std::exchange(event, nullptr), status);
}

[[gnu::noinline]] CUevent Turn::recorded_with_care(CUevent event) {
  int status = 0;
  if (!event) {  // in a green context's primary one, since any of its streams may get it later
    InContext primary(place_.context.handle);
    if ((status = DRIVER(cuEventCreate)(&event, CU_EVENT_DISABLE_TIMING))) event = nullptr;
  }
  InContext in(place_.to_enter());
  if (!status && !(status = DRIVER(cuEventRecord)(event, place_.handle))) return event;
  give_up(event, status);
  return nullptr;
}

[[gnu::cold, gnu::noinline]] void Turn::give_up(CUevent event, int status) {
  if (event) DRIVER(cuEventDestroy)(event);
  has_met_fault |= is_fault(status);
}

[[gnu::cold, gnu::noinline]] bool Turn::mark(u16 slot, u64 progress) {
  InContext in(place_.to_enter());
  int status = writer_.mark(stream, slot, progress);
  has_met_fault |= is_fault(status);
  return !status;
}

[[gnu::cold, gnu::noinline]] void Turn::stamp(size_t offset, u64 number) {
  InContext in(place_.to_enter());
  writer_.stamp(stream, offset, number);
}

void Turn::attach(WatchedContext& context, u64 index, CUevent event) {
  context.has_met_fault |= has_met_fault;
  give_event(context, stream, index, event);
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
