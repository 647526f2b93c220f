// The hooks for launches, and for what else bears on a stream's progress.
#include "launches/launching.h"

#include "hooks/hooked.h"

namespace hostcall {
namespace {

// A kernel that has printed at all has been seen to by then, since a stream queues no more
// launches.
constexpr u64 always_stamped_launches = 1024;

// A thread's turn at a stream of its context. It begins with the process's mutex held.
class Turn {
 public:
  Turn(WatchedContext& context, const StreamPlace& place, Lock& lock)
      : stream(context.stream(place)),
        writer(context.writer),
        has_met_fault(context.has_met_fault),
        key_(context.key),
        to_enter_(place.to_enter()),
        turn_(stream->turn, std::try_to_lock) {
    if (turn_) return;
    lock.unlock();
    turn_.lock();
    lock.lock();
  }

  // Null if it has gone while the mutex was not held.
  WatchedContext* context() const { return process().find(key_); }

  bool mark(u16 slot, u64 progress) {
    InContext in(to_enter_);
    int status = writer.mark(*stream, slot, progress);
    if (!status) stream->unmarked = 0;
    has_met_fault |= is_fault(status);
    return !status;
  }
  void mark_last(u16 slot) { mark(slot, StreamSlot::passed(stream->last)); }
  void stamp(size_t offset, u64 number) {
    InContext in(to_enter_);
    writer.stamp(*stream, offset, number);
  }

  const std::shared_ptr<Stream> stream;
  const MarkWriter writer;
  bool has_met_fault;  // the program may not have yet

 private:
  ContextKey key_;
  CUcontext to_enter_;
  Lock turn_;
};

// A launch that the log has, and the driver has not.
struct Logged {
  u64 record, number;
  u16 slot;
  MarkPlan marks;
  size_t stamp = 0;  // where in the log, if it has one
};

MarkedWork marked_work(const Work& work, const Stack& stack) {
  if (work.graph)
    return {mixed(stack.key(), work.graph->id), work.graph->is_always_certain, false, false};
  u64 key = mixed(stack.key(), u64(work.function));
  for (int axis = 0; axis < 3; axis++)
    key = mixed(key, u64(work.grid.shape.grid[axis]) << 32 | work.grid.shape.block[axis]);
  return {key, work.grid.kernel->is_collective, work.overlaps, work.grid.kernel->precedes_overlap};
}

size_t add_stamps(WatchedContext& context, const Work& work, u64 number, u64 stream) {
  LaunchLog& log = *context.log;
  size_t first = 0;
  if (work.graph) {
    for (size_t at : work.graph->writers) {
      Kernel& kernel = *work.graph->grids[at].kernel;
      u32 flags = first ? u32(Stamp::shares_previous) : 0;
      size_t offset = log.add_stamp(number + at, stream, work.graph->id, kernel, flags);
      first = first ? first : offset;
    }
  } else if (Kernel& kernel = *work.grid.kernel;
             kernel.writes_records && !work.overlaps && context.under_way.empty() &&
             (kernel.launches++ < always_stamped_launches || context.has_written_records())) {
    first = log.add_stamp(number, stream, 0, kernel, 0);
  }
  return first;
}

Logged add_to_log(WatchedContext& context, Stream& stream, const Work& work, const Stack& stack) {
  LaunchLog& log = *context.log;
  if (work.overlaps)
    if (auto last = context.kernels.find(stream.last_function); last != context.kernels.end())
      last->second->precedes_overlap = true;
  bool takes_slot = !log.has_slot(stream.place.id, stream.slot);
  if (takes_slot) stream.slot = log.take_slot(stream.place.id);
  u64 time = unix_now(), number = log.launches() + 1;
  u64 copies = process().copies;
  stream.may_be_held |= std::exchange(stream.copies, copies) != copies;
  MarkedWork marked = marked_work(work, stack);
  // With a mark after it, the slot is free again once the launch is done.
  marked.always_certain |= takes_slot && log.slots().size() == most_slots;
  marked.is_behind_still_stream =
      stream.slot != no_slot && stream.stands_still(log.slots()[stream.slot]);
  MarkPlan marks = context.budget.plan(stream, marked, time);
  LogRecord begun{};
  begun.time = time;
  begun.stream = stream.place.id;
  begun.slot = stream.slot;
  begun.flags = marks.flags;
  u64 record = work.graph ? log.add_replay(begun, stack, work.graph->grids, work.graph->list)
                          : log.add_launch(begun, stack, work.grid);
  stream.last = log.launches();
  if (context.table) context.table->launches.store(stream.last, std::memory_order_relaxed);
  stream.last_function = work.function;
  bool has_room = work.graph || !marked.is_behind_still_stream;
  size_t stamp = !has_room ? 0 : add_stamps(context, work, number, stream.place.id);
  context.under_way.push_back(number - 1);
  return {record, number, stream.slot, marks, stamp};
}

void change_flags(WatchedContext* context, const Logged& logged, u8 set, u8 clear) {
  if (LogRecord* record = context ? context->log->record(logged.record) : nullptr)
    record->flags = (record->flags | set) & ~clear;
}

// It is logged first, since the call may never return.
void launch_in_turn(Call& call, Turn& turn, Lock& lock, const Work& work, const Stack& stack) {
  Stream& stream = *turn.stream;
  Logged logged = add_to_log(*turn.context(), stream, work, stack);
  lock.unlock();

  if (logged.marks.before && !turn.mark(logged.slot, StreamSlot::reached(logged.number))) {
    std::lock_guard again(*lock.mutex());
    change_flags(turn.context(), logged, 0, LogRecord::has_entry_mark);
  }
  if (logged.stamp) turn.stamp(logged.stamp, logged.number);
  // Otherwise a launch that gets a fault may have had its own, as under CUDA_LAUNCH_BLOCKING.
  bool is_too_late = turn.has_met_fault;
  int status = call.pass_on();
  stream.unmarked++;
  if (logged.marks.after) turn.mark_last(logged.slot);

  lock.lock();
  if (WatchedContext* context = turn.context()) {
    std::erase(context->under_way, logged.number - 1);
    context->has_met_fault |= turn.has_met_fault;
    if (status && (is_too_late || !is_fault(status)))
      change_flags(context, logged, LogRecord::refused, 0);
    // Another thread's launch may have taken the grid id that follows the stamp's.
    if (logged.stamp && !work.graph && (status || context->log->launches() != stream.last))
      context->log->void_stamp(logged.stamp);
  }
}

int launch_one(Call& call, void* function, const Shape& shape, CUstream stream,
               bool overlaps = false) {
  if (!function) return call.pass_on();
  Work work{{nullptr, shape}, function, overlaps};
  return log_and_launch(call, stream, function, [&work](WatchedContext&) { return work; });
}

int launch_as_set(Call& call, CUfunction function, u32 width, u32 height, CUstream stream) {
  Lock lock(process().mutex);
  Shape shape{{width, height, 1}, process().block_shapes[function]};
  lock.unlock();
  return launch_one(call, function, shape, stream);
}

// Puts a mark after the stream's launches, if it has none there. `holds` says that it is to wait.
void close_launches(CUstream handle, bool per_thread, bool holds) {
  if (is_capturing(handle, per_thread)) return;
  StreamPlace place = place_of(handle, per_thread);
  Lock lock(process().mutex);
  WatchedContext* context = process().find(place.context);
  if (!context || !context->is_watched()) return;
  context->may_be_held |= holds;
  Turn turn(*context, place, lock);
  u16 slot = turn.stream->slot;
  context = turn.context();
  bool is_needed = context && turn.stream->unmarked && context->log->is_busy(place.id, slot);
  lock.unlock();
  if (is_needed) turn.mark_last(slot);
  turn.stream->may_be_held |= holds;
}

}  // namespace

bool is_capturing(CUstream stream, bool per_thread) {
  if (!process().has_captured) return false;
  if (stream == CU_STREAM_LEGACY || (!stream && !per_thread)) return false;
  if (std::lock_guard lock(process().mutex); process().graphics_captures.contains(u64(stream)))
    return true;
  CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE;
  DRIVER(cuStreamIsCapturing)(stream ? stream : CU_STREAM_PER_THREAD, &status);
  return status != CU_STREAM_CAPTURE_STATUS_NONE;
}

int log_and_launch(Call& call, CUstream stream, void* function,
                   const std::function<Work(WatchedContext&)>& describe) {
  Process& state = process();
  bool runs = !is_capturing(stream, call.per_thread);
  StreamPlace place = place_of(stream, call.per_thread);
  {
    Stack stack;
    Lock lock(state.mutex);
    WatchedContext* context = state.ready_to_launch(lock, place.context);
    auto kernel = state.kernel(lock, context, place.context, place.to_enter(), function);
    if (runs && context && context->is_watched() && !context->log->has(stack)) {
      lock.unlock();  // a thread that has the loader's lock may be waiting for it
      stack.frames();
      lock.lock();
      context = state.find(place.context);
    }
    if (runs && context && context->is_watched()) {
      Turn turn(*context, place, lock);
      Work work = (context = turn.context()) ? describe(*context) : Work{};
      work.grid.kernel = kernel.get();
      if (context && (kernel || work.graph))
        launch_in_turn(call, turn, lock, work, stack);
      else
        state.copies++;
    }
  }
  return state.checked(call.status ? *call.status : call.pass_on());
}

int hooks::launch(Call& call) {
  auto [function, gx, gy, gz, bx, by, bz, shared, stream, _] =
      ARGUMENTS(call, cuLaunchCooperativeKernel);
  return launch_one(call, function, {{gx, gy, gz}, {bx, by, bz}}, stream);
}

int hooks::launch_configured(Call& call) {
  auto [c, function, arguments, extra] = ARGUMENTS(call, cuLaunchKernelEx);
  if (!c) return call.pass_on();
  Shape shape{{c->gridDimX, c->gridDimY, c->gridDimZ}, {c->blockDimX, c->blockDimY, c->blockDimZ}};
  bool overlaps = false;
  for (const CUlaunchAttribute& attribute : std::span(c->attrs, c->attrs ? c->numAttrs : 0))
    overlaps |= attribute.id == CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION &&
                attribute.value.programmaticStreamSerializationAllowed;
  return launch_one(call, function, shape, c->hStream, overlaps);
}

// These four are the oldest way to launch, whose declarations are deprecated.
int hooks::set_block_shape(Call& call) {
  auto& words = call.words;
  int status = call.pass_on();
  std::lock_guard lock(process().mutex);
  if (!status)
    process().block_shapes[CUfunction(words[0])] = {u32(words[1]), u32(words[2]), u32(words[3])};
  return status;
}

int hooks::launch_block(Call& call) {
  return launch_as_set(call, CUfunction(call.words[0]), 1, 1, nullptr);
}

int hooks::launch_grid(Call& call) {
  return launch_as_set(call, CUfunction(call.words[0]), call.words[1], call.words[2], nullptr);
}

int hooks::launch_grid_in_stream(Call& call) {
  auto& words = call.words;
  return launch_as_set(call, CUfunction(words[0]), words[1], words[2], CUstream(words[3]));
}

// The stream is to wait for an event, a value or the host. Its launches are not what is stuck then.
int hooks::hold_stream(Call& call) {
  close_launches(CUstream(call.words[0]), call.per_thread, true);
  return may_fail(call);
}

int hooks::destroy_stream(Call& call) {
  auto [stream] = ARGUMENTS(call, cuStreamDestroy);
  if (u64(stream) <= u64(CU_STREAM_PER_THREAD)) return call.pass_on();
  bool has_launched = false;
  {
    std::lock_guard lock(process().mutex);
    for (auto& [_, context] : process().contexts)
      has_launched |= context.streams.contains(u64(stream));
  }
  if (has_launched) close_launches(stream, false, false);
  std::lock_guard no_query(process().querying);
  {
    std::lock_guard lock(process().mutex);
    for (auto& [_, context] : process().contexts) context.forget_stream(u64(stream));
    process().captures.erase(u64(stream));
    process().graphics_captures.erase(u64(stream));
  }
  return call.pass_on();
}

}  // namespace hostcall
