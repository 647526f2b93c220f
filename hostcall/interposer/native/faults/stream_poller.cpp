#include "faults/stream_poller.h"

#include <semaphore.h>

#include <chrono>

#include "companion/output.h"
#include "failure_reader.h"
#include "faults/dumps.h"
#include "faults/frozen_memory.h"
#include "launches/progress.h"
#include "process/ending.h"
#include "process/threads.h"

namespace hostcall {
namespace {

using namespace std::chrono_literals;

// The driver learns of a fault 2 ms or more after the GPU has stopped, and a poll must fall
// between.
constexpr auto tick = 500us;
constexpr unsigned ticks_before_sleep = 40;  // since waking it costs a launch a system call
constexpr auto longest_sleep = 250ms;

struct Poller {
  Poller() { sem_init(&alarm, 0, 0); }

  sem_t alarm;
  std::atomic<bool> has_started = false, is_asleep = false;
};
Poller& poller() { return per_process<Poller>(); }

void rest(std::chrono::nanoseconds span) {
  u64 end = unix_now() + span.count();
  timespec until{time_t(end / 1'000'000'000), long(end % 1'000'000'000)};
  sem_timedwait(&poller().alarm, &until);
}

// What to ask about a context.
struct Inquiry {
  ContextKey context;
  CUstream own_stream;
  bool has_asserted;  // so its kernel will never finish
};

// What a look at the contexts has found.
struct Look {
  std::vector<Inquiry> inquiries;
  bool may_print = false;
};

Look look(Process& state) {
  Look found;
  std::lock_guard lock(state.mutex);
  for (auto& [_, context] : state.contexts) {
    found.may_print |= !context.log;
    if (!context.is_watched() || state.leaving) continue;
    if (context.busy_streams.empty() && !(context.log->memory().flags & LogMemory::frozen))
      continue;
    found.may_print = true;
    FailureReader failures(*context.header, context.shift, context.failures_read);
    found.inquiries.push_back({context.key, context.own_stream, failures.finds_fatal_failure()});
  }
  return found;
}

// Returns the context's fault, or zero.
int ask(Process& state, const Inquiry& inquiry) {
  InContext in(inquiry.context.handle);
  u64 over = dumps_over();
  int status = poll_context(inquiry.context);

  Lock lock(state.mutex);
  WatchedContext* context = state.find(inquiry.context);
  if (!context) return 0;
  LogMemory& log = context->log->memory();
  bool was_frozen = log.flags & LogMemory::frozen;
  if (inquiry.has_asserted && !status && !was_frozen) log.flags |= LogMemory::caught;
  bool may_lack_events = !std::ranges::all_of(context->busy_streams, [](auto& stream) {
    return stream->backlog.empty() || stream->was_queried;
  });
  lock.unlock();
  if (inquiry.has_asserted && !status) export_suspects_memory();
  if (!is_fault(status) && (was_frozen || may_lack_events))
    status = after_any_dump(DRIVER(cuStreamQuery)(inquiry.own_stream));
  if (is_fault(status)) return status;
  if (was_frozen) unfreeze(log, over);
  return 0;
}

// Returns whether any stream is busy.
bool poll(Process& state) {
  std::unique_lock no_change(state.querying);
  Look found = look(state);
  int fault = 0;
  for (const Inquiry& inquiry : found.inquiries) fault = std::max(fault, ask(state, inquiry));
  no_change.unlock();
  tell_echoes_of_work(found.may_print);
  if (fault) state.checked(fault);
  return !found.inquiries.empty();
}

void keep_polling() {
  RelaxedCapture relaxed;
  for (unsigned idle_ticks = 0;;) try {
      end_jobs_if_asked();
      // Before the look, so that a stream that becomes busy after that finds it asleep.
      bool may_sleep = poller().is_asleep = idle_ticks >= ticks_before_sleep;
      bool is_busy = poll(process());
      idle_ticks = is_busy ? 0 : idle_ticks + !may_sleep;
      rest(may_sleep && !is_busy ? longest_sleep : tick);
      if (may_sleep && !poller().is_asleep) idle_ticks = 0;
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

}  // namespace hostcall
