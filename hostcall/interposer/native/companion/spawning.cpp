// Starting the companion, so that the program gets no child and no signal from that.
#include <fcntl.h>
#include <sched.h>
#include <spawn.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cstddef>
#include <cstdlib>
#include <cstring>
#include <string_view>
#include <vector>

#include "companion/companion.h"
#include "process/threads.h"

// The C library's clone, past the sanitizers, which would take it for a fork.
extern "C" int __clone(int (*run)(void*), void* stack, int flags, void* argument, ...);

namespace hostcall {
namespace {

// The program's, less what is meant for its own process or its own Python.
std::vector<char*> companion_environment() {
  std::vector<char*> kept;
  for (char** entry = environ; entry && *entry; entry++) {
    std::string_view text = *entry;
    if (text.starts_with("HOSTCALL_PYTHONPATH="))
      kept.push_back(*entry + std::strlen("HOSTCALL_"));
    else if (!text.starts_with("LD_PRELOAD=") && !text.starts_with("PYTHONHOME=") &&
             !text.starts_with("PYTHONPATH="))
      kept.push_back(*entry);
  }
  kept.push_back(nullptr);
  return kept;
}

// Runs `spawn` in a child that ends at once. Its end sends no SIGCHLD, no ordinary wait finds it,
// and what it has started is an orphan, which must go past a program that adopts those.
template <class Spawn>
void in_intermediate_child(Spawn spawn) {
  std::vector<char> stack(256 << 10);
  int adopts = 0;
  prctl(PR_GET_CHILD_SUBREAPER, &adopts);
  NoSignals no_signals;
  if (adopts) prctl(PR_SET_CHILD_SUBREAPER, 0);
  auto run = [](void* given) { return (*static_cast<Spawn*>(given))(), 0; };
  int child = __clone(run, stack.data() + stack.size(), CLONE_VM | CLONE_VFORK, &spawn);
  if (child > 0) waitpid(child, nullptr, __WCLONE);
  if (adopts) prctl(PR_SET_CHILD_SUBREAPER, 1);
}

void limit_waits(const OwnDescriptor& socket, timeval longest) {
  for (int option : {SO_SNDTIMEO, SO_RCVTIMEO})
    setsockopt(socket.get(), SOL_SOCKET, option, &longest, sizeof longest);
}

// Any user can listen under an abstract name, and a companion makes calls in this process.
bool connect_to_own(const OwnDescriptor& socket, std::string_view name) {
  sockaddr_un address{AF_UNIX, {}};
  size_t size = name.copy(address.sun_path + 1, sizeof address.sun_path - 1) + 1;
  ucred peer;
  socklen_t peer_size = sizeof peer;
  return !connect(socket.get(), reinterpret_cast<sockaddr*>(&address),
                  offsetof(sockaddr_un, sun_path) + size) &&
         !getsockopt(socket.get(), SOL_SOCKET, SO_PEERCRED, &peer, &peer_size) &&
         peer.uid == geteuid();
}

}  // namespace

OwnDescriptor companion_from_spare() {
  const char* reports = std::getenv("HOSTCALL_REPORT");
  if (!reports) return {};
  OwnDescriptor spare(socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0));
  NoSignals no_signals;  // each would begin a wait again
  limit_waits(spare, {1, 0});
  if (!connect_to_own(spare, std::string("hostcall-spare") + reports)) return {};
  std::string environment;
  for (const char* entry : companion_environment())
    if (entry) environment.append(entry, std::strlen(entry) + 1);
  SpareRequest request{u64(getpid()), environment.size()};
  char answer;
  if (!send_all(spare, &request, sizeof request) ||
      !send_all(spare, environment.data(), environment.size()) || !receive_all(spare, &answer, 1))
    return {};
  limit_waits(spare, {});
  return spare;
}

bool spawn_companion(int socket, int dumps) {
  const char* python = std::getenv("HOSTCALL_PYTHON");
  if (!python) return false;
  std::string pid = std::to_string(getpid());
  const char* command[] = {python,      "-P",   "-m", "hostcall.interposer.companion",
                           pid.c_str(), nullptr};
  std::vector<char*> environment = companion_environment();

  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  // It writes through the program, so that a reader sees the end when the program closes a stream.
  // Only host functions in C need those themselves.
  for (int stream = 0; stream < (std::getenv("HOSTCALL_FUNCTIONS") ? 1 : 3); stream++)
    posix_spawn_file_actions_addopen(&actions, stream, "/dev/null", O_RDWR, 0);
  posix_spawn_file_actions_adddup2(&actions, socket, int(Descriptor::sockets));
  if (dumps >= 0) posix_spawn_file_actions_adddup2(&actions, dumps, int(Descriptor::dumps));

  // It inherits a mask of all signals, so it outlasts a signal to all of a job's processes.
  posix_spawnattr_t attributes;
  posix_spawnattr_init(&attributes);
  posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETSID);
  pid_t companion;
  bool has_spawned = false;
  in_intermediate_child([&] {
    has_spawned = !posix_spawn(&companion, python, &actions, &attributes,
                               const_cast<char**>(command), environment.data());
  });
  posix_spawnattr_destroy(&attributes);
  posix_spawn_file_actions_destroy(&actions);
  return has_spawned;
}

}  // namespace hostcall
