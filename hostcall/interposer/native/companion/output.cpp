#include "companion/output.h"

#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <cstdio>
#include <memory>

#include "echo.h"
#include "hooks/call.h"
#include "process/descriptors.h"
#include "process/per_process.h"
#include "process/threads.h"

namespace hostcall {
namespace {

// From a write that failed on a thread of ours. CUDA would have made it in the program's next wait.
constinit std::atomic<int> signal_due = 0;

// The text follows what the stream has, and never lies in its buffer, which a fork would copy.
bool write_past_buffer(FILE* stream, std::string_view text) {
  int descriptor = fileno(stream);
  if (descriptor < 0) return std::fwrite(text.data(), 1, text.size(), stream) == text.size();
  if (std::fflush(stream)) return false;
  while (!text.empty()) {
    ssize_t count = write(descriptor, text.data(), text.size());
    if (count < 0 && errno != EINTR) return false;
    text.remove_prefix(std::max<ssize_t>(count, 0));
  }
  return true;
}

bool write_as_program(FILE* stream, std::string_view text) {
  if (write_past_buffer(stream, text)) return true;
  if (int signal = is_own_thread ? take_signal_of_write() : 0) signal_due = signal;
  return false;
}

struct StreamEcho : Echo {
  using Echo::Echo;

  // The stream's own lock keeps the order, since the program may hold that while it waits.
  void show_next() {
    NoCancellation no_cancellation;
    FILE* stream = to_stderr ? stderr : stdout;
    flockfile(stream);
    std::unique_ptr<FILE, void (*)(FILE*)> lock(stream, funlockfile);
    show_batch([&](std::string_view text) { write_as_program(stream, text); });
  }

  void show_all() {
    for (u64 wanted = catch_up(); shown() < wanted;) show_next();
  }

  bool to_stderr = false;
};

using Echoes = Locked<std::map<Header*, std::shared_ptr<StreamEcho>>>;

std::shared_ptr<StreamEcho> echo_of(Header* job) { return Echoes()->at(job); }

}  // namespace

void show_output() {
  for (Header* job = nullptr;;) {
    Echoes echoes;
    auto next = echoes->upper_bound(job);
    if (next == echoes->end()) return;
    job = next->first;
    std::shared_ptr<StreamEcho> echo = next->second;
    echoes.unlock();
    echo->show_all();
  }
}

void tell_echoes_of_work(bool is_any_stream_busy) {
  for (Echoes echoes; auto& [_, echo] : *echoes) echo->set_device_idle(!is_any_stream_busy);
}

void raise_signal_of_output() {
  if (int signal = signal_due && !is_own_thread ? signal_due.exchange(0) : 0) raise(signal);
}

// The rest are for the companion, which names a job by the address of its segment.

EXPORT u64 hostcall_write_stdout(const char* text, size_t size) {
  return write_as_program(stdout, {text, size});
}

EXPORT u64 hostcall_start_echo(Header* job, u32 shift, u64 patience, bool to_stderr) {
  auto echo = std::make_shared<StreamEcho>(*job, shift, std::chrono::nanoseconds(patience));
  echo->to_stderr = to_stderr;
  auto show = [echo] {
    while (echo->await_batch()) echo->show_next();
  };
  if (!start_thread("hostcall-echo", [echo] { echo->follow(); }) ||
      !start_thread("hostcall-output", show))
    return echo->stop(), false;
  (*Echoes())[job] = echo;
  return true;
}

EXPORT void hostcall_set_echo_format(Header* job, u32 site, const char* format, size_t size) {
  echo_of(job)->formats.set(site, {format, size});
}

EXPORT void hostcall_show_echo(Header* job) { echo_of(job)->show_all(); }

// Returns the number of pairs.
EXPORT u64 hostcall_echo_problems(Header* job, u32* sites_and_bits, size_t most) {
  size_t count = 0;
  for (auto [site, bits] : echo_of(job)->problems())
    if (count < most) *sites_and_bits++ = site, *sites_and_bits++ = bits, count++;
  return count;
}

EXPORT u64 hostcall_count_unechoed(Header* job) { return echo_of(job)->left_out(); }

EXPORT void hostcall_stop_echo(Header* job) {
  echo_of(job)->stop();
  Echoes()->erase(job);
}

}  // namespace hostcall
