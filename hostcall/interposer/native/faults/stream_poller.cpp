#include "faults/stream_poller.h"

#include <semaphore.h>

#include <chrono>
#include <thread>

#include "companion/output.h"
#include "failure_reader.h"
#include "faults/dumps.h"
#include "launches/progress.h"
#include "process/ending.h"
#include "process/threads.h"

namespace hostcall {
namespace {

using namespace std::chrono_literals;

// The driver reports an assert about 3 ms after its record, and the events must be queried between
// the two. A look at the failure ring takes no lock of the driver's, so it is made more often.
constexpr auto tick = 500us;
constexpr unsigned ticks_between_polls = 8;
constexpr unsigned ticks_before_sleep = 40;  // since waking it costs a launch a system call
constexpr auto longest_sleep = 250ms;
constexpr auto longest_hold = 250ms;

struct Poller {
  Poller() { sem_init(&alarm, 0, 0); }

  sem_t alarm;
  std::atomic<bool> has_started = false, is_asleep = false;
  std::atomic<u64> catches_asked = 0, catches_made = 0;
};
Poller& poller() { return per_process<Poller>(); }

thread_local bool is_poller = false;

void rest(std::chrono::nanoseconds span) {
  u64 end = unix_now() + span.count();
  timespec until{time_t(end / 1'000'000'000), long(end % 1'000'000'000)};
  sem_timedwait(&poller().alarm, &until);
}

// What to ask about a context.
struct Inquiry {
  ContextKey context;
  CUstream own_stream;
  bool has_stopped;  // for a fault, which the driver is yet to report
};

// What a look at the contexts has found.
struct Look {
  std::vector<Inquiry> inquiries;
  bool is_busy = false, may_print = false;
};

Look look(Process& state, bool is_due, bool is_held) {
  Look found;
  std::lock_guard lock(state.mutex);
  for (auto& [_, context] : state.contexts) {
    found.may_print |= !context.log;
    if (!context.is_watched() || state.leaving) continue;
    u64 flags = context.log->memory().flags;
    if (context.busy_streams.empty() && !(flags & LogMemory::frozen)) continue;
    found.may_print = found.is_busy = true;
    bool has_stopped =
        is_held || (!(flags & LogMemory::caught) &&
                    FailureReader(*context.header, context.shift, context.failures_read)
                        .finds_fatal_failure());
    if (is_due || has_stopped)
      found.inquiries.push_back({context.key, context.own_stream, has_stopped});
  }
  return found;
}

// The work that has faulted never finishes. So if all from before that time have, there was none.
void forget_false_catch(WatchedContext& context) {
  LogMemory& log = context.log->memory();
  auto is_from_before = [](auto& stream) { return stream->backlog.first() < stream->end_at_catch; };
  if (log.flags & LogMemory::caught && std::ranges::none_of(context.busy_streams, is_from_before))
    log.flags &= ~u64(LogMemory::caught);
}

// Returns the context's fault, or zero.
int ask(Process& state, const Inquiry& inquiry) {
  InContext in(inquiry.context.handle);
  u64 over = dumps_over();
  int status = poll_context(inquiry.context, !inquiry.has_stopped);
  size_t stack_limit = 0;
  if (inquiry.has_stopped) DRIVER(cuCtxGetLimit)(&stack_limit, CU_LIMIT_STACK_SIZE);

  Lock lock(state.mutex);
  WatchedContext* context = state.find(inquiry.context);
  if (!context) return 0;
  if (stack_limit) context->stack_limit = stack_limit;
  if (inquiry.has_stopped && !status) {
    for (auto& stream : context->busy_streams) stream->end_at_catch = stream->backlog.end();
    context->log->memory().flags |= LogMemory::caught;
    return 0;
  }
  if (!status) forget_false_catch(*context);
  bool was_frozen = context->log->memory().flags & LogMemory::frozen;
  bool may_lack_events = !std::ranges::all_of(context->busy_streams, [](auto& stream) {
    return stream->backlog.empty() || stream->backlog.pieces().front().event;
  });
  lock.unlock();
  if (!is_fault(status) && (was_frozen || may_lack_events))
    status = after_any_dump(DRIVER(cuStreamQuery)(inquiry.own_stream));
  if (is_fault(status)) return status;
  lock.lock();
  if (was_frozen && (context = state.find(inquiry.context))) unfreeze(context->log->memory(), over);
  return 0;
}

// Returns whether any stream is busy.
bool poll(Process& state, bool is_due) {
  u64 asked = poller().catches_asked;
  Look found = look(state, is_due, asked != poller().catches_made);
  int fault = 0;
  if (!found.inquiries.empty()) {
    std::lock_guard no_change(state.querying);
    for (const Inquiry& inquiry : found.inquiries)
      if (Lock lock(state.mutex); state.find(inquiry.context)) {
        lock.unlock();
        fault = std::max(fault, ask(state, inquiry));
      }
  }
  poller().catches_made = asked;
  if (is_due) tell_echoes_of_work(found.may_print);
  if (fault) state.checked(fault);
  return found.is_busy;
}

void keep_polling() {
  RelaxedCapture relaxed;
  is_poller = true;
  for (unsigned ticks = 0, idle_ticks = 0;; ticks++) try {
      end_jobs_if_asked();
      // Before the look, so that a stream that becomes busy after that finds it asleep.
      bool may_sleep = poller().is_asleep = idle_ticks >= ticks_before_sleep;
      bool is_busy = poll(process(), may_sleep || ticks % ticks_between_polls == 0);
      idle_ticks = is_busy ? 0 : idle_ticks + !may_sleep;
      rest(may_sleep && !is_busy ? longest_sleep : tick);
      if (may_sleep && !poller().is_asleep) idle_ticks = 0, ticks = -1;
    } catch (const std::bad_alloc&) {  // there may be memory by the next tick
      rest(tick);
    }
}

}  // namespace

void start_stream_poller() {
  if (!poller().has_started) poller().has_started = start_thread("hostcall-watch", keep_polling);
}

void wake_stream_poller() {
  if (poller().is_asleep && poller().is_asleep.exchange(false)) sem_post(&poller().alarm);
}

void catch_fault() {
  if (!poller().has_started || is_poller) return;
  u64 asked = ++poller().catches_asked;
  sem_post(&poller().alarm);
  NoCancellation no_cancellation;
  auto deadline = std::chrono::steady_clock::now() + longest_hold;
  while (poller().catches_made < asked && std::chrono::steady_clock::now() < deadline)
    std::this_thread::sleep_for(100us);
}

}  // namespace hostcall
