#include "faults/dumps.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/utsname.h>
#include <unistd.h>

#include <condition_variable>
#include <cstdlib>
#include <map>

#include "hooks/hooked.h"
#include "process/process.h"
#include "process/threads.h"

namespace hostcall {
namespace {

using namespace std::chrono_literals;

constexpr u64 largest_dump = 1 << 30;
constexpr auto longest_bar = 2s;      // after a dump, in case the driver waits for the streams
constexpr auto longest_silence = 5s;  // after a dump, for the driver's error
constexpr auto longest_delay = 5s;    // after the driver's error, for a dump to begin
constexpr auto longest_request = 45s;

// One of the driver's settings.
struct Setting {
  CUcoredumpSettings name;
  std::string value;
};

struct Dumps {
  OwnDescriptor memory{is_exact() ? memfd_create("hostcall-dump", MFD_CLOEXEC) : -1};
  bool is_set_up = false;
  std::atomic<DumpState> state = DumpState::not_asked;
  std::string folder;
  std::vector<Setting> replaced;

  std::mutex asking;  // held while the driver is asked about a job's stream
  // With each job's own stream. A change takes both mutexes, and a reader either.
  std::map<LogMemory*, std::pair<CUcontext, CUstream>> logs;

  std::mutex mutex;  // over what follows. No call of the driver is made under it.
  std::condition_variable changed;
  bool is_reading = false, is_requested = false;
  std::atomic<bool> hides_fault = false;
  u64 count = 0, awaited = 0;
};
Dumps& dumps() { return per_process<Dumps>(); }

template <class T>
std::string bytes_of(T value) {
  return {reinterpret_cast<const char*>(&value), sizeof value};
}

bool apply(Setting setting) {
  size_t size = setting.value.size();
  return !DRIVER(cuCoredumpSetAttributeGlobal)(setting.name, setting.value.data(), &size);
}

bool replace(const Setting& setting) {
  bool is_path = setting.name == CU_COREDUMP_FILE || setting.name == CU_COREDUMP_PIPE;
  Setting old{setting.name, std::string(is_path ? 1024 : setting.value.size(), '\0')};
  size_t size = old.value.size();
  if (DRIVER(cuCoredumpGetAttributeGlobal)(old.name, old.value.data(), &size) || !apply(setting))
    return false;
  if (is_path) old.value.resize(old.value.find('\0') + 1);
  dumps().replaced.push_back(old);
  return true;
}

void put_back_settings() {
  for (; !dumps().replaced.empty(); dumps().replaced.pop_back()) apply(dumps().replaced.back());
}

bool is_set(const char* variable) {
  const char* value = std::getenv(variable);
  return value && *value;
}

bool has_own_variables() {
  return std::ranges::any_of(
      std::array{"CUDA_ENABLE_COREDUMP_ON_EXCEPTION", "CUDA_ENABLE_CPU_COREDUMP_ON_EXCEPTION",
                 "CUDA_ENABLE_LIGHTWEIGHT_COREDUMP", "CUDA_ENABLE_USER_TRIGGERED_COREDUMP",
                 "CUDA_COREDUMP_FILE", "CUDA_COREDUMP_PIPE", "CUDA_COREDUMP_GENERATION_FLAGS",
                 "CUDA_DEVICE_WAITS_ON_EXCEPTION"},
      is_set);
}

// gVisor passes on none of the driver's debugging features.
bool is_under_gvisor() {
  utsname system{};
  uname(&system);
  std::string_view release = system.release;
  return release == "4.4.0" || release.ends_with("gvisor");
}

// The device stands still until the pipe has been read.
void begin_dump() {
  std::lock_guard lock(dumps().mutex);
  dumps().is_reading = true;
  dumps().hides_fault = !dumps().is_requested;
  for (auto& [log, _] : dumps().logs) {
    log->barred = 1;
    if (log->flags & LogMemory::frozen) continue;
    for (StreamSlot& slot : log->slots) slot.frozen = slot.progress();
    log->flags |= LogMemory::frozen;
  }
}

// What cannot be kept is read all the same, or the driver would never go on.
void copy_dump(const OwnDescriptor& pipe) {
  struct stat kept;
  bool keeps = !fstat(dump_descriptor(), &kept) && !kept.st_size;  // the companion has had the last
  std::array<char, 1 << 16> piece;
  u64 size = 0;
  for (ssize_t count; (count = read(pipe.get(), piece.data(), piece.size())) > 0; size += count)
    keeps = keeps && size < largest_dump &&
            pwrite(dump_descriptor(), piece.data(), count, size) == count;
}

void end_dump() {
  std::unique_lock lock(dumps().mutex);
  dumps().is_reading = false;
  dumps().count++;
  dumps().changed.notify_all();
  if (dumps().is_requested) return;  // the job is about to end, and nothing more should start
  auto is_reported = [] { return !dumps().hides_fault; };
  dumps().changed.wait_for(lock, longest_bar, is_reported);
  for (auto& [log, _] : dumps().logs) log->barred = 0;
  dumps().changed.wait_for(lock, longest_silence - longest_bar, is_reported);
  dumps().hides_fault = false;
}

void receive_dumps() {
  std::string path = dumps().folder + "/dump";
  for (;; end_dump()) {
    OwnDescriptor pipe(open(path.c_str(), O_RDONLY | O_CLOEXEC));
    if (pipe.get() < 0) return;
    begin_dump();
    copy_dump(pipe);
  }
}

// CUDA 12.4 has two switches in place of the flags.
bool make_dumps_light() {
  int flags = CU_COREDUMP_LIGHTWEIGHT_FLAGS | CU_COREDUMP_SKIP_ABORT;
  return replace({CU_COREDUMP_GENERATION_FLAGS, bytes_of(flags)}) ||
         (replace({CU_COREDUMP_LIGHTWEIGHT, bytes_of(true)}) &&
          replace({CU_COREDUMP_TRIGGER_HOST, bytes_of(false)}));
}

DumpState turn_on() {
  if (has_own_variables()) return DumpState::users_own;
  if (is_under_gvisor()) return DumpState::sandboxed;
  // The companion and `hostcall run` know the folder by this name, and remove it.
  const char* start = std::getenv("HOSTCALL_EXACT");
  std::string& folder = dumps().folder;
  folder = std::string(start ? start : "") + "." + std::to_string(getpid()) + ".XXXXXX";
  if (!start || folder.find('%') != folder.npos || dump_descriptor() < 0 ||
      !mkdtemp(folder.data()) || mkfifo((folder + "/dump").c_str(), 0600) ||
      !start_thread("hostcall-dumps", receive_dumps))
    return DumpState::no_place;

  if (replace({CU_COREDUMP_FILE, folder + "/dump" + '\0'}) &&
      replace({CU_COREDUMP_PIPE, folder + "/request" + '\0'}) && make_dumps_light() &&
      replace({CU_COREDUMP_ENABLE_ON_EXCEPTION, bytes_of(true)}) &&
      replace({CU_COREDUMP_ENABLE_USER_TRIGGER, bytes_of(true)}))
    return DumpState::on;
  put_back_settings();
  return DumpState::refused;
}

void note_fault_reported() {
  std::lock_guard lock(dumps().mutex);
  dumps().hides_fault = false;
  dumps().changed.notify_all();
}

// Zero if none has one.
int fault_of_any_job() {
  std::lock_guard lock(dumps().asking);
  for (auto& [_, own] : dumps().logs) {
    InContext in(own.first);
    if (int status = DRIVER(cuStreamQuery)(own.second); is_fault(status)) return status;
  }
  return 0;
}

// Zero if the current context has none once the driver reports the dump's fault, or should. A
// thread that has no context may have waited for a stream of any.
int await_fault() {
  RelaxedCapture relaxed;
  CUstream own = nullptr;
  int status = current_context() ? DRIVER(cuStreamCreate)(&own, CU_STREAM_NON_BLOCKING) : 0;
  for (bool is_last = false; !status && !is_last;) {
    is_last = !dumps().hides_fault;  // another thread may have been given it first
    int anys = fault_of_any_job();
    if (anys) note_fault_reported(), is_last = true;
    status = own ? DRIVER(cuStreamQuery)(own) : anys;
    if (!status && !is_last) std::this_thread::sleep_for(2ms);
  }
  if (own) DRIVER(cuStreamDestroy)(own);
  return is_fault(status) ? status : 0;
}

}  // namespace

int dump_descriptor() { return dumps().memory.get(); }

void set_up_dumps() {
  static constinit std::mutex first;  // a second thread must not make a context meanwhile
  if (!is_exact()) return;
  std::lock_guard lock(first);
  if (!std::exchange(dumps().is_set_up, true)) dumps().state = turn_on();
}

// The program changes a setting of dumps, which then are all its own.
int hooks::set_dumps(Call& call) {
  if (dumps().state.exchange(DumpState::users_own) == DumpState::on) put_back_settings();
  return call.pass_on();
}

bool has_own_dumps() {
  bool is_on = false;
  size_t size = sizeof is_on;
  DRIVER(cuCoredumpGetAttributeGlobal)(CU_COREDUMP_ENABLE_ON_EXCEPTION, &is_on, &size);
  return dumps().state != DumpState::on && (is_on || is_set("CUDA_COREDUMP_FILE"));
}

void add_dumped_log(LogMemory& log, CUcontext context, CUstream own_stream) {
  std::scoped_lock lock(dumps().asking, dumps().mutex);
  dumps().logs[&log] = {context, own_stream};
}

void remove_dumped_log(LogMemory& log) {
  std::scoped_lock lock(dumps().asking, dumps().mutex);
  dumps().logs.erase(&log);
  log.barred = 0;
}

u64 dumps_over() {
  std::lock_guard lock(dumps().mutex);
  return dumps().hides_fault || dumps().is_requested ? 0 : dumps().count;
}

void unfreeze(LogMemory& log, u64 over) {
  std::lock_guard lock(dumps().mutex);
  if (over && over == dumps().count && !dumps().is_reading) log.flags &= ~u64(LogMemory::frozen);
}

bool may_hide_fault() { return dumps().hides_fault; }

int after_any_dump(int status) {
  if (!may_hide_fault()) return status;
  int fault = is_fault(status) ? status : await_fault();
  if (!fault) return status;
  note_fault_reported();
  return fault;
}

// For the process that runs a launch again. Returns whether a fault will write a dump to the file.
EXPORT int hostcall_dump_to(const char* path) {
  return !is_under_gvisor() && replace({CU_COREDUMP_FILE, std::string(path) + '\0'}) &&
         make_dumps_light() && replace({CU_COREDUMP_ENABLE_ON_EXCEPTION, bytes_of(true)});
}

// The rest are for the companion, and this one for `hostcall doctor` too.
EXPORT DumpState hostcall_dump_state() { return dumps().state; }

// Until that of a fault is whole. A call can return the fault before the driver has begun its dump.
EXPORT void hostcall_await_dump() {
  std::unique_lock lock(dumps().mutex);
  dumps().changed.wait_for(lock, longest_delay,
                           [] { return dumps().is_reading || dumps().count > dumps().awaited; });
  dumps().changed.wait_for(lock, longest_request, [] { return !dumps().is_reading; });
  dumps().awaited = dumps().count;
}

// Asks for one of the kernels that run, and waits for it.
EXPORT void hostcall_request_dump() {
  std::unique_lock lock(dumps().mutex);
  dumps().is_requested = true;
  u64 before = dumps().count;
  int pipe = open((dumps().folder + "/request").c_str(), O_WRONLY | O_NONBLOCK | O_CLOEXEC);
  bool asked = pipe >= 0 && write(pipe, "1", 1) == 1;
  if (pipe >= 0) close(pipe);
  if (asked)
    dumps().changed.wait_for(lock, longest_request, [&] { return dumps().count > before; });
}

}  // namespace hostcall
