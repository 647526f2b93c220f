#include "hangs/host_state.h"

#include <signal.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cstring>

#include "hooks/call.h"
#include "hooks/loaded_libraries.h"
#include "process/clock.h"
#include "process/per_process.h"
#include "stacks/texts.h"

namespace hostcall {
namespace {

// The memory is private at first, since gloo's collectives can come before there is a companion.
struct KeptHostState {
  static HostState& mapped() {
    int flags = MAP_PRIVATE | MAP_ANONYMOUS;
    void* start = mmap(nullptr, sizeof(HostState), PROT_READ | PROT_WRITE, flags, -1, 0);
    if (start == MAP_FAILED) throw std::bad_alloc();
    return *static_cast<HostState*>(start);
  }

  HostState& memory = mapped();
  Texts texts{memory.text, memory.text_end};
};

// For `abort`, which may take no lock. A forked child does not have the memory.
constinit std::atomic<HostState*> shared_host_state = nullptr;
constinit std::atomic<pid_t> owner_of_host_state = 0;

// As dlsym would with RTLD_NEXT, but with no lock and no memory, since the program is broken.
void* next_abort() {
  bool is_past_ours = false;
  for (const link_map* library = _r_debug.r_map; library; library = library->l_next) {
    if (void* found = is_past_ours ? defined_in(*library, "abort") : nullptr) return found;
    is_past_ours |= library->l_ld == _DYNAMIC;
  }
  return nullptr;
}

}  // namespace

void change_host_state(const std::function<void(HostState&)>& change) {
  guarded([&] {
    if (intercepting()) change(Locked<KeptHostState>()->memory);
  });
}

[[gnu::noinline]] void note_collective(const std::string& kernel, const Stack& stack) {
  Locked<KeptHostState> kept;
  HostState& memory = kept->memory;
  Texts& texts = kept->texts;
  auto has_room = [&] { return memory.text_end < sizeof memory.text - Texts::most_for_a_stack; };
  if (!texts.find(stack) && has_room()) {
    kept.unlock();
    stack.frames();
    kept.lock();
  }
  u64 at = memory.collectives % kept_collectives;
  bool fits = has_room();
  memory.kernels[at] = fits ? texts.position_of(kernel) : HostState::no_text;
  memory.stacks[at] = fits ? texts.position_of(stack) : HostState::no_text;
  memory.collectives++;
}

// Moves the companion's mapping, at `given`, into the place of the private memory.
EXPORT int hostcall_share_host_state(void* given) try {
  PythonLayout python = {};
  u64 runtime = describe_python(python);  // which can take the loader's lock
  Locked<KeptHostState> kept;
  HostState& memory = kept->memory;
  memory.python = python, memory.python_runtime = runtime;
  std::memcpy(given, &memory, memory.text - reinterpret_cast<char*>(&memory) + memory.text_end);
  if (mremap(given, sizeof memory, sizeof memory, MREMAP_MAYMOVE | MREMAP_FIXED, &memory) !=
      &memory)
    return 0;
  shared_host_state = &memory;
  owner_of_host_state = getpid();
  return 1;
} catch (const std::exception&) {
  return 0;
}

// Python is about to shut down. `exception` is JSON, or empty.
EXPORT void hostcall_note_python_ending(const char* exception) {
  change_host_state([&](HostState& memory) {
    std::string_view(exception).copy(memory.exception, sizeof memory.exception - 1);
    memory.python_ended_at = unix_now();
  });
}

// That tells a watchdog's abort from a program that has gone on after a pause, and failed.
EXPORT void note_abort() asm("abort");
void note_abort() {
  if (pid_t pid = getpid(); owner_of_host_state == pid && syscall(SYS_gettid) != pid)
    shared_host_state.load()->is_aborted_by_thread = 1;
  if (void* next = next_abort()) return reinterpret_cast<void (*)()>(next)();
  raise(SIGABRT);
  _exit(127);
}

}  // namespace hostcall
