#include "hang_watch.h"

#include <signal.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <future>
#include <thread>

#include "failure_reader.h"
#include "segment.h"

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
  auto watching = [&] { return !stopped && state_of(segment.header()) == JobState::attached; };
  u64 read = 0;
  FailureReader reader(segment.header(), segment.shift(), read);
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
  start_reader(
      "hostcall-watch", std::make_unique<JobSegment>(descriptor, shift),
      [plan, stopped = stopped_](const JobSegment& segment) { watch(segment, plan, *stopped); });
}

}  // namespace hostcall
