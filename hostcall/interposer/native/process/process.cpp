#include "process/process.h"

#include <algorithm>

#include "activity.h"
#include "companion/output.h"
#include "cuda/faults.h"
#include "faults/dumps.h"
#include "faults/fault_report.h"
#include "faults/stream_poller.h"
#include "memory/heap_fallback.h"
#include "process/ending.h"

namespace hostcall {
namespace {

void begin_watching(WatchedContext& context, const Answer& answer, u64 log_flags) {
  context.header = reinterpret_cast<const Header*>(answer.header);
  context.shift = answer.shift;
  context.activity = answer.activity;
  context.table = reinterpret_cast<TableMemory*>(answer.table);
  if (context.table) process().tracker.open(context.key, context.device, context.table);
  start_stream_poller();
  if (!answer.log) return;
  context.log.emplace(reinterpret_cast<void*>(answer.log));
  context.writer = {answer.log_on_device, reinterpret_cast<CUfunction>(answer.stamp_kernel)};
  context.own_stream = reinterpret_cast<CUstream>(answer.own_stream);
  context.log->memory().flags |= log_flags;
  add_dumped_log(context.log->memory(), context.key.handle, context.own_stream);
}

// In its context. One with no job has only a heap to connect to, if that.
Kernel connected_kernel(ContextKey key, void* handle, bool has_job, bool has_units) {
  Kernel kernel(handle);
  CUmodule module = kernel.module;
  if (!module) return kernel;

  auto variable = [&](const char* name) {
    CUdeviceptr address = 0;
    return DRIVER(cuModuleGetGlobal)(&address, nullptr, module, name) ? 0 : address;
  };
  if (CUdeviceptr trampolines = variable("__hostcall_trampolines");
      trampolines || variable("__hostcall_from_ptx")) {
    std::optional<Answer> answer;
    if (has_job)
      answer =
          process().companion.tell({Message::kernel, key, {.module = u64(module)}, kernel.symbol});
    if (trampolines && !answer) connect_free(key.id, trampolines);
    kernel.writes_records = answer && answer->writes_records;
  } else {
    kernel.writes_records = has_job && (has_units || variable("__hostcall_context"));
  }
  return kernel;
}

}  // namespace

[[gnu::noinline]] bool is_fault(int status) {
  return status && std::ranges::count(cuda_faults, status);
}

[[gnu::noinline]] void note_lost_work() noexcept try {
  static constinit std::atomic<bool> has_said = false;
  if (!has_said.exchange(true))
    report("Skipped", "some calls of a process that had no memory left for hostcall");
  Process& state = process();
  state.has_lost_work = true;
  state.tracker.set_flag(TableMemory::incomplete);
  std::lock_guard lock(state.mutex);
  for (auto& [_, context] : state.contexts)
    if (context.log) context.log->memory().flags |= LogMemory::lacks_work;
} catch (const std::exception&) {
}

u64 WatchedContext::launches_passed_on() const {
  u64 passed = log->launches();
  for (auto& stream : busy_streams)
    if (u64 number = stream->under_way.load(std::memory_order_acquire))
      passed = std::min(passed, number - 1);
  return passed;
}

bool WatchedContext::has_written_records() const {
  auto is_written = [&](RingId ring) {
    auto* start = reinterpret_cast<const char*>(header) + ring_offset(ring, shift);
    return __atomic_load_n(&reinterpret_cast<const Unit*>(start)->tag, __ATOMIC_RELAXED) != 0;
  };
  return process().has_own_job || is_written(print_ring) || is_written(heap_ring) ||
         is_written(failure_ring);
}

[[gnu::noinline]] const std::shared_ptr<Stream>& WatchedContext::other_stream(
    const StreamPlace& place) {
  auto found = streams.find(place.id);
  if (found == streams.end()) found = streams.emplace(place.id, Stream::at(place)).first;
  return recent_stream = found->second;
}

void WatchedContext::forget_stream(u64 id) {
  recent_stream = nullptr;
  if (streams.erase(id) && log) log->retire_slot(id);
}

void WatchedContext::forget_kernels() {
  auto keep_kernels = [](Backlog& backlog) {
    for (std::span pieces : {backlog.finished(), backlog.pieces()})
      for (Unfinished& piece : pieces)
        if (piece.kind == Unfinished::launch)
          piece.code = static_cast<const Kernel*>(piece.code.get())->shared_from_this();
  };
  for (auto& [_, stream] : streams) keep_kernels(stream->backlog);
  for (auto& stream : busy_streams) keep_kernels(stream->backlog);  // it may have been destroyed
  launch_sites = {};
  kernels.clear();
}

[[gnu::noinline]] WatchedContext* Process::find_other(ContextKey key) {
  auto found = contexts.find(key.handle);
  if (found == contexts.end() || found->second.key != key) return nullptr;
  return recent_context = &found->second;
}

WatchedContext* Process::opened(Lock& lock, ContextKey key) {
  if (leaving || !key) return nullptr;
  if (WatchedContext* context = find(key)) return context;
  lock.unlock();
  end_jobs(Ending::has_gone, [&](const WatchedContext& context) {
    return context.key.handle == key.handle && context.key.id != key.id;
  });
  end_jobs_at_exit();
  CUdevice device = 0;
  {
    InContext in(key.handle);
    DRIVER(cuCtxGetDevice)(&device);
  }
  bool wants_table = tracking_level() != TrackingLevel::none;
  Details details{.device = u64(device), .intercepting = intercepting(), .with_table = wants_table};
  auto answer = companion.tell({Message::open, key, details});
  int is_under_mps = 0;
  DRIVER(cuDeviceGetAttribute)(&is_under_mps, CU_DEVICE_ATTRIBUTE_MPS_ENABLED, device);
  u64 log_flags = has_own_dumps() * LogMemory::runs_past_faults;
  if (is_under_mps) log_flags |= LogMemory::shares_faults;
  lock.lock();
  if (leaving) return nullptr;
  auto [found, is_new] = contexts.try_emplace(key.handle);
  WatchedContext& context = found->second;
  if (is_new) {
    context.key = key;
    context.device = device;
    begin_watching(context, answer.value_or(Answer{}), log_flags);
    if (has_lost_work && context.log) context.log->memory().flags |= LogMemory::lacks_work;
  }
  return &context;
}

WatchedContext* Process::ready_to_launch(Lock& lock, ContextKey key) {
  WatchedContext* context = opened(lock, key);
  if (!context || context->may_launch) return context;
  lock.unlock();
  companion.tell({Message::launching, key});
  lock.lock();
  if ((context = find(key))) context->may_launch = true;
  return context;
}

std::shared_ptr<Kernel> Process::kernel(Lock& lock, WatchedContext*& context, ContextKey key,
                                        CUcontext to_enter, void* function) {
  if (!function) return nullptr;
  if (context) {
    if (auto known = context->kernels.find(function); known != context->kernels.end())
      return known->second;
  } else if (!has_heap(key.id)) {  // it has one still for the destructors that run at an exit
    return nullptr;
  }
  bool has_job = context && context->header, has_units = context && context->has_units;
  lock.unlock();
  std::shared_ptr<Kernel> made;
  {
    InContext in(to_enter);
    made = std::make_shared<Kernel>(connected_kernel(key, function, has_job, has_units));
    read_stack_limit(key);  // which the driver raises for a kernel that needs more
  }
  lock.lock();
  if (!(context = find(key))) return nullptr;
  return context->kernels.try_emplace(function, made).first->second;
}

void Process::read_stack_limit(ContextKey key) {
  size_t bytes = 0;
  if (DRIVER(cuCtxGetLimit)(&bytes, CU_LIMIT_STACK_SIZE)) return;
  std::lock_guard lock(mutex);
  if (WatchedContext* context = find(key)) context->stack_limit = bytes;
}

[[gnu::noinline]] int Process::checked_closely(int status) {
  status = after_any_dump(status);
  if (!is_fault(status)) return status;
  settle_logs();
  follow(true);
  std::lock_guard lock(mutex);
  return without_dump.try_emplace(status, status).first->second;
}

void Process::follow(bool failed) {
  show_output();
  raise_signal_of_output();
  std::vector<ContextKey> with_news;
  {
    std::lock_guard lock(mutex);
    for (auto& [_, context] : contexts)
      if (context.header &&
          (failed || activity(*context.header, context.shift, failure_ring) != context.activity))
        with_news.push_back(context.key);
  }
  for (ContextKey key : with_news) {
    Answer answer = companion.tell({Message::follow, key}).value_or(Answer{});
    std::lock_guard lock(mutex);
    if (answer.fault) without_dump[answer.fault] = answer.fault_without_dump;
    if (WatchedContext* context = find(key)) {
      context->activity = answer.activity;
      if (!answer.goes_on) context->header = nullptr;
    }
  }
}

}  // namespace hostcall
