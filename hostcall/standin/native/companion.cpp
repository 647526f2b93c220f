#include "companion.h"

#include <fcntl.h>
#include <poll.h>
#include <spawn.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <string_view>
#include <vector>

#include "driver.h"
#include "dumps.h"
#include "threads.h"

namespace hostcall {
namespace {

// As in remote_driver.py. One with no name says that the answer to a message follows.
struct Request {
  char name[64];
  u64 context;
  Words words;  // or the sizes of buffers
  u32 sent;     // a bit for each argument that is a buffer whose bytes follow
  u32 results;  // and for each that is a buffer that goes back
};
constexpr int channels = 6;
// The companion's waits for the daemon end after `patience`. This is for one that is stopped.
constexpr int longest_silence_ms = 120'000;

bool transfer(int socket, const void* data, size_t size, bool sending) {
  for (char *at = (char*)data, *end = at + size; at < end;) {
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

void* keep_image(const char* image, size_t size) {
  void* copy = std::malloc(size + 1);
  return copy ? std::memcpy(copy, image, size + 1) : nullptr;
}

void* function_named(const std::string& name) {
  if (name == "dump_state") return reinterpret_cast<void*>(dump_state);
  if (name == "await_dump") return reinterpret_cast<void*>(await_dump);
  if (name == "request_dump") return reinterpret_cast<void*>(request_dump);
  if (name == "echo") return reinterpret_cast<void*>(echo);
  if (name == "keep_image") return reinterpret_cast<void*>(keep_image);
  return original_named(name.c_str());
}

// Makes a call in the request's context, and leaves the thread as it was.
u64 perform(const Request& request) {
  void* function = function_named(request.name);
  if (!function) return CUDA_ERROR_NOT_FOUND;
  CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_RELAXED;  // the program may be capturing
  CUcontext before = nullptr, wanted = reinterpret_cast<CUcontext>(request.context);
  if (wanted) {
    DRIVER(cuThreadExchangeStreamCaptureMode)(&mode);
    DRIVER(cuCtxGetCurrent)(&before);
    if (before != wanted) DRIVER(cuCtxSetCurrent)(wanted);
  }
  u64 result = std::apply(reinterpret_cast<Function>(function), request.words);
  if (std::string_view(request.name).ends_with("Synchronize")) result = after_any_dump(result);
  if (wanted) {
    if (before != wanted) DRIVER(cuCtxSetCurrent)(before);
    DRIVER(cuThreadExchangeStreamCaptureMode)(&mode);
  }
  return result;
}

// False if the companion should be given up.
bool answer_request(int channel, Request& request) try {
  std::vector<char> buffers[12];
  Words& words = request.words;
  for (int i = 0; i < 12; i++) {
    if (!((request.sent | request.results) >> i & 1)) continue;
    buffers[i].resize(words[i] + 1);
    if (request.sent >> i & 1 && !transfer(channel, buffers[i].data(), words[i], false))
      return false;
    words[i] = reinterpret_cast<u64>(buffers[i].data());
  }
  u64 result = perform(request);
  transfer(channel, &result, sizeof result, true);
  for (int i = 0; i < 12; i++)
    if (request.results >> i & 1) transfer(channel, buffers[i].data(), buffers[i].size() - 1, true);
  return true;
} catch (const std::bad_alloc&) {
  return false;
}

// Until the companion hangs up.
void serve_channel(int channel) {
  Request request;
  while (transfer(channel, &request, sizeof request, false) && answer_request(channel, request)) {
  }
  close(channel);
}

// The program's, less what is meant for its own process or its own Python.
std::vector<std::string> companion_environment() {
  std::vector<std::string> kept;
  for (char** entry = environ; *entry; entry++) {
    std::string_view text = *entry;
    if (text.starts_with("HOSTCALL_PYTHONPATH="))
      kept.emplace_back(text.substr(std::strlen("HOSTCALL_")));
    else if (!text.starts_with("LD_PRELOAD=") && !text.starts_with("PYTHONHOME=") &&
             !text.starts_with("PYTHONPATH="))
      kept.emplace_back(text);
  }
  return kept;
}

// Through a shell that ends at once, so that the program has no child that it does not know of.
void run_companion(const posix_spawn_file_actions_t& actions) {
  const char* python = std::getenv("HOSTCALL_PYTHON");
  if (!python) return;
  std::string pid = std::to_string(getpid());
  const char* line = "\"$0\" -P -m hostcall.standin.companion $1 &";
  const char* command[] = {"/bin/sh", "-c", line, python, pid.c_str(), nullptr};
  std::vector<std::string> variables = companion_environment();
  std::vector<char*> environment;
  for (std::string& variable : variables) environment.push_back(variable.data());
  environment.push_back(nullptr);

  posix_spawnattr_t attributes;
  posix_spawnattr_init(&attributes);
  posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETSID);  // Ctrl-C is the program's alone
  pid_t shell;
  if (!posix_spawn(&shell, command[0], &actions, &attributes, const_cast<char**>(command),
                   environment.data()))
    while (waitpid(shell, nullptr, 0) < 0 && errno == EINTR) {
    }
  posix_spawnattr_destroy(&attributes);
}

}  // namespace

void Companion::start() {
  std::call_once(started_, [this] { spawn(); });
}

void Companion::spawn() {
  original_named("cuInit");  // the first takes the loader's lock, which this thread may hold
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_addopen(&actions, 0, "/dev/null", O_RDONLY, 0);
  if (!std::getenv("HOSTCALL_FUNCTIONS"))  // those in C may print
    posix_spawn_file_actions_addopen(&actions, 1, "/dev/null", O_WRONLY, 0);
  std::vector<int> ours, theirs;
  for (int pair[2];
       ours.size() <= channels && !socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, pair);) {
    // Clear of the standard streams, which may be closed, and of where theirs are going.
    ours.push_back(fcntl(pair[0], F_DUPFD_CLOEXEC, 16));
    theirs.push_back(fcntl(pair[1], F_DUPFD_CLOEXEC, 16));
    ::close(pair[0]);
    ::close(pair[1]);
    posix_spawn_file_actions_adddup2(&actions, theirs.back(), 2 + theirs.size());
  }
  if (dump_descriptor() >= 0)
    posix_spawn_file_actions_adddup2(&actions, dump_descriptor(), 3 + theirs.size());
  if (ours.size() > channels) run_companion(actions);
  posix_spawn_file_actions_destroy(&actions);
  for (int descriptor : theirs) ::close(descriptor);

  while (ours.size() > 1 &&
         start_thread("hostcall-calls", [channel = ours.back()] { serve_channel(channel); }))
    ours.pop_back();
  if (ours.size() == 1)
    socket_ = ours[0];
  else
    for (int descriptor : ours) ::close(descriptor);
  if (socket_ < 0) report("Skipped", "a process has no room for its companion");
}

std::optional<Answer> Companion::tell(const Message& message) {
  start();
  std::lock_guard lock(mutex_);
  if (socket_ < 0) return std::nullopt;
  auto& [kind, context, words, text] = message;
  u64 head[] = {kind, context, words[0], words[1], words[2], text.size()};
  Answer answer;
  if (transfer(socket_, head, sizeof head, true) &&
      transfer(socket_, text.data(), text.size(), true) && await_answer(kind) &&
      transfer(socket_, &answer, sizeof answer, false))
    return answer;
  ::close(std::exchange(socket_, -1));
  report("Skipped", "a process has lost its companion, and is watched no further");
  return std::nullopt;
}

// Meanwhile this thread makes the companion's calls, since it may hold locks that those need.
bool Companion::await_answer(Message::Kind kind) {
  bool was_inside = std::exchange(inside_hostcall, true), is_heard;
  Request request;
  while ((is_heard = await_word(kind) && transfer(socket_, &request, sizeof request, false)) &&
         request.name[0] && (is_heard = answer_request(socket_, request))) {
  }
  inside_hostcall = was_inside;
  return is_heard;
}

bool Companion::await_word(Message::Kind kind) {
  // Those two echo, and an output that blocks is the user's choice.
  bool echoes = kind == Message::follow || kind == Message::close;
  pollfd answer{socket_, POLLIN, 0};
  int ready;
  while ((ready = poll(&answer, 1, echoes ? -1 : longest_silence_ms)) < 0 && errno == EINTR) {
  }
  return ready > 0;
}

void report(const char* type, const char* why) {
  const char* path = std::getenv("HOSTCALL_REPORT");
  int file = path ? open(path, O_WRONLY | O_APPEND | O_CLOEXEC) : -1;
  if (file < 0 && std::string_view(type) == "AssertsRemoved") return;
  if (file < 0) return void(std::fprintf(stderr, "hostcall: not instrumented: %s\n", why));
  dprintf(file, "{\"type\":\"%s\",\"why\":\"%s\"}\n", type, why);
  close(file);
}

void discard_image(const void* image) { std::free(const_cast<void*>(image)); }

}  // namespace hostcall
