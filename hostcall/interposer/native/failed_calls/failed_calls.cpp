// An event goes to a job of the process. With none, as in the child of a fork, it goes to `hostcall
// run`, so that a program that only looks for a GPU gets no job for that.
#include "failed_calls/failed_calls.h"

#include <unistd.h>

#include <bit>
#include <cstdio>
#include <cstdlib>

#include "failed_calls/event_limits.h"
#include "failed_calls/events.h"
#include "failed_calls/kinds.h"
#include "process/process.h"

namespace hostcall {
namespace {

constexpr size_t most_failing_sites = 512;
constexpr size_t stack_bytes = 16'000;  // so that an event with two fits a note
constexpr size_t frames_to_caller = 64;

// One function that fails with one status, from one stack.
struct FailingSite {
  u64 index, count;
  ContextKey job;
};

struct FailingSites {
  std::map<u64, FailingSite> by_key;
  // What is to be told of the calls that succeed, and to which jobs.
  std::map<u64, ContextKey> waiting;
  std::set<std::string> failed_functions;  // since the program last went on
  int launches_to_follow = 0;
};

// The child of a fork keeps these.
struct StartOfCuda {
  pid_t pid;
  std::string stack;
};
constinit std::atomic<const StartOfCuda*> start_of_cuda = nullptr;
constinit std::atomic<bool> has_forked_since_start = false;
constinit std::atomic<pid_t> process_with_reported_failure = 0;
constinit std::atomic<u64> failures_told = 0;

bool has_failed_for_fork(const Call& call) {
  const StartOfCuda* start = start_of_cuda;
  return call.status == CUDA_ERROR_NOT_INITIALIZED && start && start->pid != getpid();
}

void send_event(const CallEvent& event, ContextKey job, void* function = nullptr) {
  if (job)
    process().companion.tell({Message::call_event, job, {.function = u64(function)}, event.text()});
  else
    report_event((event.text() + "\n").c_str());
}

// It takes no memory and no lock, since an exit can come from a signal handler.
void report_exit(int status, void* = nullptr) {
  if (process_with_reported_failure != getpid()) return;
  char line[128];
  std::snprintf(line, sizeof line, "{\"type\":\"exited\",\"pid\":%d,\"time\":%llu,\"status\":%d}\n",
                getpid(), static_cast<unsigned long long>(unix_now()), status & 0xff);
  report_event(line);
}

// That of the call's context, or else any of the process. Nothing if that one has ended in a fault.
std::optional<ContextKey> job_for(const Call& call) {
  Process& state = process();
  if (std::lock_guard lock(state.mutex); state.contexts.empty()) return ContextKey{};
  ContextKey key = place_of(CUstream(target_of(call).stream), call.per_thread).context;
  std::lock_guard lock(state.mutex);
  WatchedContext* context = state.find(key);
  if (!context && !state.contexts.empty()) context = &state.contexts.begin()->second;
  return context && context->header ? std::optional(context->key) : std::nullopt;
}

// The program or library that has called the driver, or CUDA's shared runtime.
std::string native_caller() {
  for (const NamedFrame& frame : native_frames(native_key(), frames_to_caller))
    if (!has_any(frame.file, {"/libcudart", "/libcuda.so"})) return frame.file;
  return "";
}

int architecture_of_gpu() {
  CUdevice device = 0;
  int major = 0, minor = 0;
  DRIVER(cuCtxGetDevice)(&device);
  DRIVER(cuDeviceGetAttribute)(&major, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, device);
  DRIVER(cuDeviceGetAttribute)(&minor, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, device);
  return 10 * major + minor;
}

CallEvent first_failure(const Call& call, const Stack& stack) {
  const char *error = nullptr, *meaning = nullptr;
  DRIVER(cuGetErrorName)(CUresult(*call.status), &error);
  DRIVER(cuGetErrorString)(CUresult(*call.status), &meaning);
  CallEvent event("failed_call");
  event.add("function", json_of_bytes(call.name))
      .add("status", u32(*call.status))
      .add("error", json_of_bytes(error ? error : ""))
      .add("meaning", json_of_bytes(meaning ? meaning : ""))
      .add("stack", json_of_stack(stack.frames(), stack_bytes));
  // Naming frames in a large library takes milliseconds, and no other failure is judged by this.
  if (launches_kernel(call.name) || lacks_code(*call.status) || has_failed_for_fork(call))
    event.add("caller", json_of_bytes(native_caller()));
  if (has_failed_for_fork(call)) return event.add("started_at", start_of_cuda.load()->stack);
  if (*call.status == CUDA_ERROR_INVALID_VALUE) event.add("spans", json_of_spans(call));
  return event.add("launch", json_of_launch(call)).add("architecture", architecture_of_gpu());
}

void note_failure(const Call& call) {
  if (is_fault(*call.status) || is_routine(call, has_failed_for_fork(call)) || process().leaving ||
      python_is_finalizing())
    return;
  std::optional<ContextKey> job = job_for(call);
  if (!job) return;
  Stack stack;
  void* function = target_of(call).function;
  u64 key = stack.key();
  for (u64 part : {u64(call.original), u64(*call.status), u64(function), job->id})
    key = mixed(key, part);

  Locked<FailingSites> sites;
  if (sites->by_key.size() == most_failing_sites && !sites->by_key.contains(key)) return;
  auto found = sites->by_key.try_emplace(key, FailingSite{sites->by_key.size(), 0, *job}).first;
  found->second.count++;
  FailingSite site = found->second;
  if (site.count > most_counted_failures && !std::has_single_bit(site.count)) return;
  sites->waiting[job->id] = *job;
  sites->failed_functions.insert(call.name);
  if (site.count == 1) sites->launches_to_follow = followed_launches;
  follows_failed_call = true;
  sites.unlock();

  if (!*job && !process_with_reported_failure.exchange(getpid())) on_exit(report_exit, nullptr);
  CallEvent event = site.count == 1 ? first_failure(call, stack) : CallEvent("failed_again");
  if (site.count > 1) event.add("count", site.count);
  send_event(event.add("site", site.index), *job, function);
  failures_told++;
}

void note_success(const Call& call) {
  std::string_view name = call.name;
  Locked<FailingSites> sites;
  bool is_followed =
      sites->launches_to_follow && (launches_kernel(name) || name.starts_with("cuGraphLaunch"));
  bool goes_on = !sites->failed_functions.empty() &&
                 (is_new_work(name) || sites->failed_functions.contains(call.name));
  std::map<u64, ContextKey> jobs;
  if (is_followed || goes_on) {
    jobs = sites->waiting;
    sites->failed_functions.clear();
    sites->launches_to_follow -= is_followed;
  }
  if (sites->failed_functions.empty() && !sites->launches_to_follow) {
    sites->waiting.clear();
    follows_failed_call = false;
  }
  sites.unlock();
  if (jobs.empty()) return;

  CallEvent event("went_on");
  if (is_followed)
    event.add("launch", json_of_launch(call))
        .add("stack", json_of_stack(Stack().frames(), stack_bytes));
  for (auto& [_, job] : jobs) send_event(event, job);
}

}  // namespace

void note_call(const Call& call) {
  if (!call.name) return;
  int before = errno;
  *call.status ? note_failure(call) : note_success(call);
  errno = before;
}

void note_start_of_cuda() {
  if (start_of_cuda) return;
  auto start =
      std::make_unique<StartOfCuda>(getpid(), json_of_stack(Stack().frames(), stack_bytes));
  if (const StartOfCuda* none = nullptr; !start_of_cuda.compare_exchange_strong(none, start.get()))
    return;
  start.release();
  pthread_atfork([] { has_forked_since_start = true; }, nullptr, nullptr);
}

// The rest are for the program's Python: see adapters/boot/_hostcall_failures.py.

EXPORT u64 hostcall_failed_calls() { return failures_told; }

EXPORT void hostcall_note_exit(int status) { report_exit(status); }

// A framework has seen for itself that it cannot use CUDA in this child.
EXPORT void hostcall_note_bad_fork() {
  Call call{.name = "", .status = CUDA_ERROR_NOT_INITIALIZED};
  if (has_failed_for_fork(call)) guarded([&] { note_call(call); });
}

// Both arguments are JSON.
EXPORT void hostcall_note_exception(const char* topic, const char* stack) {
  guarded([&] {
    std::map<u64, ContextKey> jobs = Locked<FailingSites>()->waiting;
    CallEvent event("raised");
    event.add("topic", topic).add("stack", stack);
    if (has_forked_since_start) {  // it may be a child's exception
      event.add("started_at", start_of_cuda.load()->stack);
      jobs[0] = {};
    }
    for (auto& [_, job] : jobs) send_event(event, job);
  });
}

}  // namespace hostcall
