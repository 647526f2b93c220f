// The stream poller: a thread that asks the driver about streams that stand still. So a fault is
// known even if the program never waits, and launches with no mark after them are seen done.
#include <chrono>
#include <thread>

#include "companion/output.h"
#include "faults/dumps.h"
#include "process/ending.h"
#include "process/threads.h"

namespace hostcall {
namespace {

constexpr std::chrono::milliseconds poll_interval{20};

// What to ask about a context.
struct Inquiry {
  ContextKey context;
  u64 launches;
  CUstream own_stream;
  std::vector<std::shared_ptr<Stream>> streams;
};

// Notes which slots have moved. Nothing if none stands still with launches to do.
std::optional<Inquiry> inquiry_for(WatchedContext& context, bool may_query_streams) {
  LaunchLog& log = *context.log;
  bool is_frozen = log.memory().flags & LogMemory::frozen;
  std::set<u64> stalled;
  context.seen_marks.resize(log.slots().size());
  for (size_t index = 0; StreamSlot& slot : log.slots()) {
    u64 marked = slot.marked;
    if (std::exchange(context.seen_marks[index++], marked) != marked)
      slot.moved_at = unix_now();
    else if (slot.is_busy())
      stalled.insert(slot.stream);
  }
  for (auto [stream, _] : log.streams_with_no_slot()) stalled.insert(stream);
  if (!is_frozen && stalled.empty()) return std::nullopt;
  Inquiry inquiry{context.key, context.launches_passed_on(), context.own_stream, {}};
  for (u64 id : stalled)
    if (auto found = context.streams.find(id);
        may_query_streams && found != context.streams.end() && found->second->place.can_be_queried)
      inquiry.streams.push_back(found->second);
  return inquiry;
}

// Returns the context's fault, or zero.
int ask(Process& state, const Inquiry& inquiry) {
  if (DRIVER(cuCtxSetCurrent)(inquiry.context.handle)) return 0;
  u64 over = dumps_over();
  std::vector<u64> idle;
  for (auto& stream : inquiry.streams)
    if (!DRIVER(cuStreamQuery)(stream->place.handle)) idle.push_back(stream->place.id);
  int status = after_any_dump(DRIVER(cuStreamQuery)(inquiry.own_stream));
  DRIVER(cuCtxSetCurrent)(nullptr);
  if (is_fault(status)) return status;

  std::lock_guard lock(state.mutex);
  if (WatchedContext* context = state.find(inquiry.context)) {
    unfreeze(context->log->memory(), over);
    for (u64 stream : idle) context->log->add_wait(stream, inquiry.launches);
  }
  return 0;
}

// Returns the fault of some context, or zero.
int look(Process& state) {
  std::lock_guard no_change(state.querying);
  std::vector<Inquiry> inquiries;
  {
    std::lock_guard lock(state.mutex);
    // A query of a stream that is being captured, or that joins a capture, would spoil that.
    for (auto& [_, context] : state.contexts)
      if (context.is_watched() && !state.leaving)
        if (auto inquiry = inquiry_for(context, state.captures.empty()))
          inquiries.push_back(*inquiry);
  }
  int fault = 0;
  for (const Inquiry& inquiry : inquiries) fault = std::max(fault, ask(state, inquiry));
  return fault;
}

bool is_any_stream_busy(Process& state) {
  std::lock_guard lock(state.mutex);
  return std::ranges::any_of(state.contexts, [](auto& each) {
    auto& log = each.second.log;
    return !log || std::ranges::any_of(log->slots(), &StreamSlot::is_busy);
  });
}

}  // namespace

void start_stream_poller() {
  if (process().has_poller) return;
  process().has_poller = start_thread("hostcall-watch", [] {
    RelaxedCapture relaxed;
    while (true) try {
        std::this_thread::sleep_for(poll_interval);
        end_jobs_if_asked();
        if (int fault = look(process())) process().checked(fault);
        tell_echoes_of_work(is_any_stream_busy(process()));
      } catch (const std::bad_alloc&) {  // there may be memory by the next tick
      }
  });
}

}  // namespace hostcall
