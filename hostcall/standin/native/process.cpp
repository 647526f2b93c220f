#include "process.h"

#include <dlfcn.h>
#include <pthread.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cstring>

#include "activity.h"
#include "cuda/faults.h"
#include "dumps.h"

namespace hostcall {
namespace {

Process* this_process = new Process;

// A child of a fork cannot use its parent's contexts.
void start_anew() {
  auto* fresh = new Process;
  fresh->units = this_process->units;
  this_process = fresh;
}
const int fork_hook = pthread_atfork(nullptr, nullptr, start_anew);

bool is_under_cuda_gdb() {
  char text[2048] = {}, name[32] = {};
  int tracer = 0;
  auto read_file = [](const std::string& path, char* into, size_t size) {
    if (FILE* file = std::fopen(path.c_str(), "re")) {
      (void)!std::fread(into, 1, size - 1, file);
      std::fclose(file);
    }
  };
  read_file("/proc/self/status", text, sizeof text);
  if (const char* line = std::strstr(text, "TracerPid:"))
    std::sscanf(line, "TracerPid: %d", &tracer);
  if (tracer) read_file("/proc/" + std::to_string(tracer) + "/comm", name, sizeof name);
  return std::string_view(name).starts_with("cuda-gdb");
}

// Those change or replay kernels themselves, and know nothing of gates.
bool is_under_another_tool() {
  for (char** entry = environ; *entry; entry++)
    for (const char* start : {"CUDA_INJECTION64_PATH=", "NV_SANITIZER_INJECTION_",
                              "NV_COMPUTE_PROFILER_", "NSYS_PROFILING_SESSION_ID="})
      if (std::string_view(*entry).starts_with(start)) return true;
  return is_under_cuda_gdb();
}

}  // namespace

EXPORT int hostcall_intercepting() { return intercepting(); }

bool intercepting() {
  static const bool is = [] {
    if (!find_symbol(RTLD_DEFAULT, "hostcall_intercepting") || !std::getenv("HOSTCALL_RUN"))
      return false;
    const char* preloaded = std::getenv("LD_PRELOAD");
    if (!preloaded || !std::strstr(preloaded, "libhostcall_standin")) return false;
    if (!is_under_another_tool()) return true;
    report("Skipped",
           "finished kernels and launches of a process that a debugger, sanitizer or profiler has");
    return false;
  }();
  return is;
}

Process& process() { return *this_process; }

bool is_fault(int status) { return status && std::ranges::count(cuda_faults, status); }

u64 stream_id(CUstream stream, bool per_thread) {
  thread_local u64 own = u64(gettid()) << 8 | u64(CU_STREAM_PER_THREAD);
  if (stream == CU_STREAM_PER_THREAD || (!stream && per_thread)) return own;
  return stream == CU_STREAM_LEGACY ? 0 : u64(stream);
}

EXPORT int hostcall_has_jobs() {
  std::unique_lock lock(process().mutex, std::try_to_lock);
  return !lock || !process().contexts.empty();
}

// Also for a forked Python, which leaves without the exit hooks.
EXPORT void hostcall_close() {
  bool was_inside = std::exchange(inside_hostcall, true);
  std::unique_lock no_query(process().querying,
                            std::chrono::seconds(1));  // the driver may be stuck
  {
    std::lock_guard lock(process().mutex);
    process().leaving = true;
  }
  process().close(Process::exits, [](auto&) { return true; });
  inside_hostcall = was_inside;
}

bool WatchedContext::has_written_records() const {
  auto is_written = [&](RingId ring) {
    auto* start = reinterpret_cast<const char*>(header) + ring_offset(ring, shift);
    return __atomic_load_n(&reinterpret_cast<const Unit*>(start)->tag, __ATOMIC_RELAXED) != 0;
  };
  return process().has_own_job || is_written(print_ring) || is_written(heap_ring) ||
         is_written(failure_ring);
}

std::shared_ptr<Stream> WatchedContext::stream(CUstream given, bool per_thread) {
  u64 id = stream_id(given, per_thread);
  std::shared_ptr<Stream>& found = streams[id];
  if (found) return found;
  found = std::make_shared<Stream>();
  found->id = id;
  found->handle = given ? given : per_thread ? CU_STREAM_PER_THREAD : CU_STREAM_LEGACY;
  CUcontext owner = nullptr;
  DRIVER(cuStreamGetCtx)(found->handle, &owner);
  found->can_be_queried = owner == handle && found->handle != CU_STREAM_PER_THREAD;
  return found;
}

void WatchedContext::forget_stream(u64 id) {
  if (streams.erase(id) && log) log->retire_lane(id);
}

WatchedContext* Process::find(CUcontext handle, u64 id) {
  auto found = contexts.find(handle);
  return found != contexts.end() && found->second.id == id ? &found->second : nullptr;
}

WatchedContext* Process::current_if_watched() {
  CUcontext handle = nullptr;
  unsigned long long id = 0;
  if (DRIVER(cuCtxGetCurrent)(&handle) || !handle || DRIVER(cuCtxGetId)(handle, &id))
    return nullptr;
  WatchedContext* context = find(handle, id);
  return context && context->is_watched() ? context : nullptr;
}

WatchedContext* Process::current() {
  WatchedContext* context = current_before_launching();
  if (context && !std::exchange(context->may_launch, true))
    companion.tell({Message::launching, u64(context->handle)});
  return context;
}

WatchedContext* Process::current_before_launching() {
  CUcontext handle = nullptr;
  unsigned long long id = 0;
  if (leaving || DRIVER(cuCtxGetCurrent)(&handle) || !handle || DRIVER(cuCtxGetId)(handle, &id))
    return nullptr;
  auto found = contexts.find(handle);
  if (found != contexts.end() && found->second.id == id) return &found->second;
  if (found != contexts.end()) close(found->second, has_gone);

  // Only now, so that it runs before the hooks that CUDA has registered in starting.
  [[maybe_unused]] static int exit_hook = std::atexit(hostcall_close);
  WatchedContext& context = contexts[handle];
  context.handle = handle;
  context.id = id;
  open(context);
  return &context;
}

void Process::open(WatchedContext& context) {
  DRIVER(cuCtxGetDevice)(&context.device);
  bool wants_books = books_level() != BooksLevel::none;
  Message message{
      Message::open, u64(context.handle), {u64(context.device), intercepting(), wants_books}};
  auto [header, shift, activity, books, log, log_on_device, stamp_kernel, own_stream] =
      companion.tell(message).value_or(Answer{}).words;
  context.header = reinterpret_cast<const Header*>(header);
  context.shift = shift;
  context.activity = activity;
  context.books = reinterpret_cast<BooksMemory*>(books);
  if (books) bookkeeper.open(context.handle, context.device, context.books);
  if (!log) return;
  context.log.emplace(reinterpret_cast<void*>(log));
  context.writer = {log_on_device, reinterpret_cast<CUfunction>(stamp_kernel)};
  context.own_stream = reinterpret_cast<CUstream>(own_stream);
  if (has_own_dumps()) context.log->memory().flags |= LogMemory::runs_past_faults;
  if (has_green_context) context.log->memory().flags |= LogMemory::shares_faults;
  add_dumped_log(context.log->memory());
  start_watch();
}

Kernel& Process::kernel(WatchedContext& context, void* handle) {
  auto [found, added] = context.kernels.try_emplace(handle);
  if (!added) return found->second;
  auto function = static_cast<CUfunction>(handle);
  CUmodule module = nullptr;
  if (DRIVER(cuFuncGetModule)(&module, function) &&
      !DRIVER(cuKernelGetFunction)(&function, static_cast<CUkernel>(handle)))
    DRIVER(cuFuncGetModule)(&module, function);
  const char* symbol = nullptr;
  if (!module || DRIVER(cuFuncGetName)(&symbol, function) || !symbol) symbol = "";
  Kernel& kernel = found->second;
  kernel.name = demangled(symbol);
  kernel.is_collective = kernel.name.starts_with("nccl");
  if (!module || !context.header) return kernel;

  auto has = [&](const char* name) {
    CUdeviceptr variable = 0;
    return !DRIVER(cuModuleGetGlobal)(&variable, nullptr, module, name);
  };
  if (has("__hostcall_gates") || has("__hostcall_from_ptx")) {
    auto answer = companion.tell({Message::kernel, u64(context.handle), {u64(module)}, symbol});
    kernel.writes_records = answer && answer->words[0];
  } else {
    kernel.writes_records = context.has_units || has("__hostcall_context");
  }
  return kernel;
}

int Process::heard(int status) {
  status = after_any_dump(status);
  if (!is_fault(status)) return status;
  follow(true);
  std::lock_guard lock(mutex);
  return undumped_.try_emplace(status, status).first->second;
}

void Process::follow(bool failed) {
  std::vector<CUcontext> with_news;
  {
    std::lock_guard lock(mutex);
    for (auto& [handle, context] : contexts)
      if (context.header &&
          (failed || activity(*context.header, context.shift) != context.activity))
        with_news.push_back(handle);
  }
  for (CUcontext handle : with_news) {  // other threads can launch meanwhile
    Answer answer = companion.tell({Message::follow, u64(handle)}).value_or(Answer{});
    auto& [alive, activity, fault, undumped] = reinterpret_cast<u64(&)[4]>(answer.words);
    std::lock_guard lock(mutex);
    if (fault) undumped_[fault] = undumped;
    if (auto found = contexts.find(handle); found != contexts.end()) {
      found->second.activity = activity;
      if (!alive) found->second.header = nullptr;
    }
  }
}

void Process::close(Ending why, const std::function<bool(const WatchedContext&)>& chosen) {
  std::lock_guard lock(mutex);
  for (auto at = contexts.begin(); at != contexts.end();)
    if (WatchedContext& context = (at++)->second; chosen(context)) close(context, why);
}

void Process::close_primary(CUdevice device) {
  unsigned flags;
  int active = 0;
  CUcontext primary = nullptr;
  DRIVER(cuDevicePrimaryCtxGetState)(device, &flags, &active);
  if (active && !DRIVER(cuDevicePrimaryCtxRetain)(&primary, device))
    DRIVER(cuDevicePrimaryCtxRelease)(device);
  // After a fault the driver does not name it.
  close(will_go, [&](auto& context) {
    return primary ? context.handle == primary : active && context.device == device;
  });
}

void Process::close(WatchedContext& context, Ending why) {
  // At an exit they stay open, for the destructors that have yet to run.
  if (why != exits) bookkeeper.close(context.handle);
  companion.tell({Message::close, u64(context.handle), {why}});
  if (context.log) {
    remove_dumped_log(context.log->memory());
    if (why != exits) munmap(&context.log->memory(), sizeof(LogMemory));
  }
  std::erase_if(captures, [&](auto& capture) { return capture.second == context.id; });
  contexts.erase(CUcontext(context.handle));
}

}  // namespace hostcall
