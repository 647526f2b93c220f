#include "poller.h"

#include <pthread.h>
#include <sys/eventfd.h>

#include <algorithm>

namespace hostcall {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;

// A job that has just written will often write again, and an idle daemon must cost next to nothing.
constexpr Clock::duration spin_time = 500us, alert_time = 2s, alert_sleep = 100us;

// A round takes time for each job, so with many there are fewer rounds. A job that breaks a long
// silence then waits for a small share of that silence at most.
static Clock::duration idle_sleep(size_t jobs, Clock::duration silence) {
  return std::min<Clock::duration>(1ms * std::clamp<size_t>(jobs / 2, 1, 32), silence / 400);
}

namespace {

// One user's segments. A round serves one of them, so many jobs take no more time than one.
struct Turns {
  std::vector<std::shared_ptr<Segment>> segments;
  size_t next = 0;

  bool take() {
    for (size_t tried = 0; tried < segments.size(); tried++)
      if (segments[next++ % segments.size()]->pass()) return true;
    return false;
  }
};

}  // namespace

Poller::Poller(u32 threads, int wake) : wake_(wake) {
  for (u32 i = 0; i < threads; i++) {
    Thread& added = threads_.emplace_back();
    added.thread = std::jthread([this, &added](std::stop_token stop) { run(added, stop); });
  }
}

void Poller::add(std::shared_ptr<Segment> segment) {
  std::lock_guard lock(mutex_);
  Thread& idlest =
      *std::ranges::min_element(threads_, {}, [](Thread& t) { return t.segments.size(); });
  idlest.segments.push_back(std::move(segment));
  idlest.changed = true;
  count_++;
  change_.notify_all();
}

void Poller::remove(const std::shared_ptr<Segment>& segment) {
  std::lock_guard lock(mutex_);
  for (Thread& thread : threads_)
    if (std::erase(thread.segments, segment)) {
      thread.changed = true;
      count_--;
    }
}

void Poller::stop() {
  for (Thread& thread : threads_) thread.thread.request_stop();
  for (Thread& thread : threads_) thread.thread = {};  // which joins it
}

bool Poller::working() {
  std::lock_guard lock(mutex_);
  bool all = true;
  for (Thread& thread : threads_)
    if (!thread.segments.empty()) all &= thread.went_round.exchange(false);
  return all;
}

void Poller::run(Thread& self, std::stop_token stop) {
  pthread_setname_np(pthread_self(), "hostcall-poll");
  std::map<const void*, Turns> users;
  for (auto last_work = Clock::now(); !stop.stop_requested();) {
    if (self.changed) {
      users.clear();
      std::unique_lock lock(mutex_);
      if (!change_.wait(lock, stop, [&] { return !self.segments.empty(); })) return;
      for (auto& segment : self.segments) users[segment->owner()].segments.push_back(segment);
      self.changed = false;
    }
    bool worked = false;
    for (auto& [owner, turns] : users) {
      if (!turns.take()) continue;
      worked = true;
      if (armed_.exchange(false)) eventfd_write(wake_, 1);
    }
    self.went_round.store(true, std::memory_order_relaxed);
    auto now = Clock::now();
    if (worked)
      last_work = now;
    else if (now - last_work < spin_time)
      std::this_thread::yield();
    else
      std::this_thread::sleep_for(
          now - last_work < alert_time ? alert_sleep : idle_sleep(count_, now - last_work));
  }
}

}  // namespace hostcall
