#include "hang_watch.h"

#include <hostcall/platform.h>
#include <pthread.h>
#include <signal.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <future>
#include <thread>

#include "failure_reader.h"

namespace hostcall {
namespace {

using namespace std::chrono_literals;

constexpr auto tick = 100ms;

// Counts ticks, so that time for which a debugger holds the process is left out.
bool returns_within(double seconds, std::function<void()> work) {
  std::packaged_task<void()> task(std::move(work));
  std::future<void> done = task.get_future();
  std::thread(std::move(task)).detach();
  for (auto waited = 0ms; waited < seconds * 1s; waited += tick)
    if (done.wait_for(tick) == std::future_status::ready) return true;
  return false;
}

void watch(const JobSegment& segment, const HangWatch::Plan& plan, std::atomic<bool>& stopped) {
  auto watching = [&] {
    JobState state;
    __atomic_load(&segment.header().state, &state, __ATOMIC_ACQUIRE);
    return !stopped && state == JobState::attached;
  };
  FailureReader reader(segment);
  while (watching() && !reader.finds_fatal_failure()) std::this_thread::sleep_for(tick);
  if (!watching() || returns_within(plan.seconds, plan.await_device) || !watching()) return;

  if (!returns_within(1.0, plan.explain))
    returns_within(1.5, [&] { (void)!std::system(plan.explain_command.c_str()); });
  returns_within(0.2, [] { std::fflush(nullptr); });
  if (plan.process != getpid()) kill(plan.process, SIGKILL);
  _exit(1);  // exit hooks would wait for the device
}

}  // namespace

HangWatch::HangWatch(int descriptor, u32 shift, Plan plan) {
  // A mapping of its own, since the job may let go of the segment at any time.
  auto segment = std::make_shared<JobSegment>(descriptor, shift);
  madvise(&segment->header(), segment->bytes(), MADV_DONTFORK);
  std::thread([segment, plan = std::move(plan), stopped = stopped_] {
    sigset_t all;  // the program's signals are for its own threads
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, nullptr);
    pthread_setname_np(pthread_self(), "hostcall-watch");
    watch(*segment, plan, *stopped);
  }).detach();
}

}  // namespace hostcall
