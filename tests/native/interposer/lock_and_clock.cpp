// The interposer's lock keeps threads apart, and its clock keeps to the system's and to their
// order.
#include <cassert>
#include <chrono>
#include <mutex>
#include <thread>
#include <vector>

#include "process/clock.h"
#include "process/mutex.h"

using namespace hostcall;
using namespace std::chrono_literals;

int main() {
  constexpr u64 turns = 50'000, allowed_error = 5'000;  // nanoseconds
  Mutex mutex;
  u64 count = 0, last_time = 0;
  auto work = [&] {
    for (u64 turn = 0; turn < turns; turn++) {
      errno = EDOM;
      std::lock_guard lock(mutex);
      assert(errno == EDOM);
      u64 before = unix_now(), time = time_of_work(), after = unix_now();
      assert(time > last_time && before < time + allowed_error && time < after + allowed_error);
      last_time = time;
      count++;
      if (turn % 5000 == 0) std::this_thread::sleep_for(5ms);  // the others sleep too
    }
  };
  std::vector<std::thread> threads;
  for (int index = 0; index < 4; index++) threads.emplace_back(work);
  for (auto& thread : threads) thread.join();
  assert(count == turns * threads.size());
}
