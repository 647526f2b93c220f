// The stub: what a program from `hostcall nvcc` loads under `hostcall run`. For each device that
// the program uses it starts a companion, nvcc/companion.py, which is the job. The stub only tells
// it of launches and synchronizes, and makes the calls that it asks for.
#include <cuda.h>
#include <dlfcn.h>
#include <fcntl.h>
#include <hostcall/nvcc/unit.h>
#include <pthread.h>
#include <signal.h>
#include <spawn.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <map>
#include <mutex>
#include <set>
#include <string>
#include <thread>
#include <vector>

#include "activity.h"

#define EXPORT extern "C" __attribute__((visibility("default")))

namespace hostcall {
namespace {

// As in companion.py and remote_device.py.
enum class Kind : u64 { load, follow, close, reset };
struct Message {
  Kind kind;
  u64 layout = 0, anchor = 0;
};
struct Answer {
  u64 header, shift, activity;
};
struct Request {
  char name[64];
  u64 words[12];  // or the sizes of buffers, whose bytes follow
  u32 buffers;    // a bit for each argument that is one
  u32 results;    // and for each that goes back
};
constexpr int channels = 4, max_devices = 64;

bool transfer(int socket, void* data, size_t size, bool sending) {
  for (char *at = static_cast<char*>(data), *end = at + size; at < end;) {
    ssize_t count = sending ? send(socket, at, end - at, MSG_NOSIGNAL) : read(socket, at, end - at);
    if (count <= 0 && !(count && errno == EINTR)) return false;
    at += std::max<ssize_t>(count, 0);
  }
  return true;
}

// Device lines go through the program's own buffer, as CUDA's do.
u64 echo(const char* text, size_t size) {
  return std::fwrite(text, 1, size, stdout) == size && !std::fflush(stdout);
}

// Looked up in the driver, which brings the C library with it.
void* function_named(const std::string& name) {
  static void* driver = dlopen("libcuda.so.1", RTLD_NOW);
  return name == "echo" ? reinterpret_cast<void*>(echo) : dlsym(driver, name.c_str());
}

void make_calls(int channel) {
  std::map<std::string, void*> functions;
  for (Request request; transfer(channel, &request, sizeof request, false);) {
    std::vector<char> buffers[12];
    u64* w = request.words;
    for (int i = 0; i < 12; i++) {
      if (!(request.buffers >> i & 1)) continue;
      buffers[i].resize(w[i] + 1);
      if (!transfer(channel, buffers[i].data(), w[i], false)) return;
      w[i] = reinterpret_cast<u64>(buffers[i].data());
    }
    void*& function = functions[request.name];
    if (!function) function = function_named(request.name);
    using Any = u64(u64, u64, u64, u64, u64, u64, u64, u64, u64, u64, u64, u64);
    u64 result = !function ? u64(CUDA_ERROR_NOT_FOUND)
                           : reinterpret_cast<Any*>(function)(w[0], w[1], w[2], w[3], w[4], w[5],
                                                              w[6], w[7], w[8], w[9], w[10], w[11]);
    transfer(channel, &result, sizeof result, true);
    for (int i = 0; i < 12; i++)
      if (request.results >> i & 1)
        transfer(channel, buffers[i].data(), buffers[i].size() - 1, true);
  }
}

// Until the companion hangs up.
void serve_channel(int channel) {
  pthread_setname_np(pthread_self(), "hostcall-stub");
  make_calls(channel);
  close(channel);
}

// As wire/runs.py would.
void report_loss() {
  const char *path = std::getenv("HOSTCALL_REPORT"), *why = "an nvcc program has no companion";
  int report = path ? open(path, O_WRONLY | O_APPEND | O_CLOEXEC) : -1;
  if (report < 0) return void(std::fprintf(stderr, "hostcall: not instrumented: %s\n", why));
  dprintf(report, "{\"type\":\"Missed\",\"why\":\"%s\"}\n", why);
  close(report);
}

// A companion process, and the threads that make its calls.
class Companion {
 public:
  explicit Companion(int device) {
    posix_spawn_file_actions_t actions;
    posix_spawn_file_actions_init(&actions);
    posix_spawn_file_actions_addopen(&actions, 0, "/dev/null", O_RDONLY, 0);
    posix_spawn_file_actions_addopen(&actions, 1, "/dev/null", O_WRONLY, 0);
    std::vector<int> theirs;
    for (int pair[2];
         theirs.size() <= channels && !socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, pair);) {
      sockets_.push_back(pair[0]);
      theirs.push_back(fcntl(pair[1], F_DUPFD_CLOEXEC, 16));  // clear of where they are going
      close(pair[1]);
      posix_spawn_file_actions_adddup2(&actions, theirs.back(), 2 + theirs.size());
    }
    std::string pid = std::to_string(getpid()), index = std::to_string(device);
    const char* python = std::getenv("HOSTCALL_PYTHON");
    const char* command[] = {python,      "-P",          "-m",   "hostcall.nvcc.companion",
                             pid.c_str(), index.c_str(), nullptr};
    // It forks at once, so the program has no child that it does not know of.
    pid_t child;
    if (python &&
        !posix_spawn(&child, python, &actions, nullptr, const_cast<char**>(command), environ))
      while (waitpid(child, nullptr, 0) < 0 && errno == EINTR) {
      }
    posix_spawn_file_actions_destroy(&actions);
    for (int descriptor : theirs) close(descriptor);

    sigset_t all, before;  // the program's signals are for its own threads
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    for (size_t i = 1; i < sockets_.size(); i++) std::thread(serve_channel, sockets_[i]).detach();
    pthread_sigmask(SIG_SETMASK, &before, nullptr);
  }

  Companion(const Companion&) = delete;
  ~Companion() {
    if (!sockets_.empty()) close(sockets_[0]);  // each channel's thread closes its own
  }

  // If the companion has gone, so has the job, and waits on the device end by themselves.
  void tell(Message message) {
    if (gone_) return;
    gone_ = sockets_.empty() || !transfer(sockets_[0], &message, sizeof message, true) ||
            !transfer(sockets_[0], &last_, sizeof last_, false);
    if (!gone_) return;
    last_ = {};
    report_loss();
  }

  void follow(bool failed) {
    auto* header = reinterpret_cast<const Header*>(last_.header);
    if (header && (failed || activity(*header, last_.shift) != last_.activity))
      tell({Kind::follow});
  }

  std::set<const HostcallUnit*> loaded;

 private:
  std::vector<int> sockets_;  // ours to it, and then the channels of its calls
  Answer last_{};
  bool gone_ = false;
};

// All that the stub knows. It is never destroyed, since the program's own destructors may still
// launch.
struct State {
  std::mutex mutex;
  std::set<const HostcallUnit*> units;
  std::map<int, Companion> companions;
  std::atomic<int (*)(int*)> current_device = nullptr;
  std::atomic<bool> ready[max_devices] = {};  // has every unit
  bool leaving = false;
};
State* state = new State;

void close_device(int device, Kind why) {
  if (auto found = state->companions.find(device); found != state->companions.end()) {
    found->second.tell({why});
    state->companions.erase(found);
  }
  state->ready[device] = false;
}

void at_exit() {
  std::lock_guard lock(state->mutex);
  state->leaving = true;
  while (!state->companions.empty()) close_device(state->companions.begin()->first, Kind::close);
}

void in_child() {
  auto* fresh = new State;
  fresh->units = state->units;
  fresh->current_device = state->current_device.load();
  state = fresh;
}
const int fork_hook = pthread_atfork(nullptr, nullptr, in_child);

int current_device() {
  int device = -1;
  auto ask = state->current_device.load();
  return ask && !ask(&device) && device < max_devices ? device : -1;
}

}  // namespace

EXPORT void hostcall_add(const HostcallUnit* unit) {
  std::lock_guard lock(state->mutex);
  state->units.insert(unit);
  state->current_device = unit->current_device;
  for (auto& ready : state->ready) ready = false;
}

EXPORT void hostcall_remove(const HostcallUnit* unit) {
  std::lock_guard lock(state->mutex);
  state->units.erase(unit);
  state->current_device = state->units.empty() ? nullptr : (*state->units.begin())->current_device;
  for (auto& [device, companion] : state->companions) companion.loaded.erase(unit);
}

// Connects every unit, since the launch may be of any, and others may come from code we cannot see.
EXPORT void hostcall_launching() {
  int device = current_device();
  if (device < 0 || state->ready[device]) return;
  std::lock_guard lock(state->mutex);
  if (state->leaving) return;
  for (const HostcallUnit* unit : state->units) {
    auto found = state->companions.find(device);
    if (found != state->companions.end() && found->second.loaded.contains(unit)) continue;
    void* anchor = nullptr;
    if (unit->anchor && unit->locate(&anchor, unit->anchor)) continue;  // dropped as unused
    // Only now, so that it runs before the hooks that CUDA has registered in starting.
    [[maybe_unused]] static int exit_hook = std::atexit(at_exit);
    Companion& companion = state->companions.try_emplace(device, device).first->second;
    companion.loaded.insert(unit);
    companion.tell({Kind::load, unit->layout, reinterpret_cast<u64>(anchor)});
  }
  state->ready[device] = true;
}

EXPORT void hostcall_synchronized(int failed) {
  std::lock_guard lock(state->mutex);
  for (auto& [device, companion] : state->companions) companion.follow(failed);
}

EXPORT void hostcall_resetting() {
  int device = current_device();
  std::lock_guard lock(state->mutex);
  if (device >= 0) close_device(device, Kind::reset);
}

}  // namespace hostcall
