// The job's dispatcher, functions, agent and rings, used by the device's own code.
#include <hostcall/call.h>
#include <hostcall/port.h>

#include "agent.h"
#include "dispatcher.h"
#include "support.h"

using namespace hostcall;

// Two reads race by design, since the other side is a device that can take no lock.
//
// `load_unit` reads a unit's words whatever its tag, and callers drop them if the tag is wrong.
extern "C" const char* __tsan_default_suppressions() { return "race_top:hostcall::load_unit\n"; }
// The dispatcher's memcmp of the tickets is a hint, and it loads each again before it acts.
extern "C" const char* __tsan_default_options() { return "intercept_memcmp=0"; }

namespace {

constexpr u32 callers = 4, rounds = 300;
constexpr u64 endless = 1ull << 50;
enum Name : u64 { sum = 1, batched, replaced, stuck, nobody };

constexpr u64 int64_code = 5;
constexpr u64 of_scalar = int64_code | int64_code << code_bits;
constexpr u64 of_span = int64_code | (int64_code | span_code) << code_bits;

struct Device {
  std::unique_ptr<Calls> calls = std::make_unique<Calls>();
  std::unique_ptr<Context> context = std::make_unique<Context>();

  Device() { context->calls = calls.get(), context->rings[heap_ring].patience = endless; }

  std::pair<CallStatus, u64> call(Name name, u64 signature, Block argument, bool posted = false) {
    Call call{name, signature, 1, posted, 0, {argument}};
    CallStatus status = exchange_call(*context, Group{1}, name, call);
    return {status, call.result};
  }
};

std::pair<CallStatus, u64> ok(u64 result) { return {CallStatus::ok, result}; }

std::thread serve(std::shared_ptr<Function> function, auto* address) {
  return std::thread([=] { function->serve_with(reinterpret_cast<void*>(address)); });
}

u64 add_up(u64* values, u64 count) {
  for (u64 i = 1; i < count; i++) values[0] += values[i];
  return values[0];
}

u64 negate(u64 value) { return -value; }

// As the thread of a Python function does. Returns the sum of all the arguments.
u64 serve_batches(Function& function) {
  u64 total = 0;
  for (std::vector<u64> words; !(words = function.take().words).empty();) {
    CHECK(function.begin_call());
    for (u64& word : words) total += word, word *= 2;
    function.finish(words, std::vector<u8>(words.size()), {});
  }
  return total;
}

void make_calls(Device& device, Dispatcher& dispatcher, u32 caller, u64 (&array)[2]) {
  cpu::self.slot = caller / 2;  // pairs of them want the same port
  dispatcher.share(u64(array), sizeof array);
  for (u32 i = 0; i < rounds; i++) {
    array[0] = i, array[1] = caller;
    CHECK(device.call(sum, of_span, make_block(u64(array), 2)) == ok(i + caller));
    CHECK(array[0] == i + caller);
    bool posted = i % 2;
    CHECK(device.call(batched, of_scalar, {i, 0, 0}, posted) == ok(posted ? 0 : 2 * i));
    auto result = device.call(replaced, of_scalar, {i, 0, 0});
    CHECK(result == ok(-u64(i)) || result.first == CallStatus::timeout);
    if (i % 32) continue;
    CHECK(device.call(nobody, of_scalar, {i, 0, 0}).first == CallStatus::unknown);
    CHECK(device.call(sum, of_scalar, {i, 0, 0}).first == CallStatus::mismatch);
    CHECK(device.call(sum, of_span, make_block(u64(array), 3)).first == CallStatus::mismatch);
  }
}

void every_call_is_answered_once() {
  Device device;
  Dispatcher dispatcher(*device.calls, std::chrono::hours(1));
  std::vector<std::thread> servers, threads;
  u64 total = 0, arrays[callers][2];
  servers.push_back(serve(dispatcher.add(sum, of_span, false), add_up));
  servers.push_back(serve(dispatcher.add(replaced, of_scalar, false), negate));
  servers.emplace_back([&, function = dispatcher.add(batched, of_scalar, true)] {
    total = serve_batches(*function);
  });
  for (u32 i = 0; i < callers; i++)
    threads.emplace_back([&, i] { make_calls(device, dispatcher, i, arrays[i]); });

  std::map<u32, CallFailures::Entry> failures;
  for (u32 i = 0; i < 20; i++, nap(2000000)) {
    servers.push_back(serve(dispatcher.add(replaced, of_scalar, false), negate));
    failures.merge(dispatcher.take_failures());
    dispatcher.idle();
  }
  for (auto& thread : threads) thread.join();
  while (!dispatcher.idle()) nap(100000);
  dispatcher.stop();
  for (auto& server : servers) server.join();
  failures.merge(dispatcher.take_failures());
  CHECK(total == callers * rounds * (rounds - 1) / 2);
  CHECK(failures.contains(nobody) && failures.contains(sum) && !failures.contains(batched));
}

void a_stuck_function_is_answered_for() {
  static std::atomic<bool> released = false;
  Device device;
  Dispatcher dispatcher(*device.calls, std::chrono::milliseconds(20));
  std::thread server = serve(
      dispatcher.add(stuck, of_scalar, false), +[](u64 value) {
        while (!released) nap(100000);
        return value;
      });
  for (u32 i = 0; i < 3; i++)
    CHECK(device.call(stuck, of_scalar, {i, 0, 0}).first == CallStatus::timeout);
  released = true;
  // The late answer must not pass for that of a later call.
  for (u32 i = 3;; i++)
    if (auto result = device.call(stuck, of_scalar, {i, 0, 0});
        result.first != CallStatus::timeout) {
      CHECK(result == ok(i));
      break;
    }
  dispatcher.stop();
  server.join();
  CHECK(dispatcher.take_failures().contains(stuck));
}

void the_agent_backs_what_it_grants() {
  constexpr u32 groups = 16;
  auto header = std::make_unique<Header>();
  auto blocks = reserve_on_cpu(groups * group_bytes);
  auto heap =
      std::make_shared<HeapMemory>(blocks, reserve_on_cpu(HeapMemory::bits_bytes(groups)), groups);
  Agent agent(*header, heap);
  std::thread device([&] {
    u64 calls = 0;
    for (u32 wanted = 1; wanted < groups + 3; wanted++) {
      u32 backed = call_port(header->heap_port, calls, wanted, wanted, endless);
      CHECK(backed == std::min(wanted, groups));
      CHECK(load(&header->heap_reserved) == backed * group_bytes);
      reinterpret_cast<char*>(blocks->address())[backed * group_bytes - 1] = 1;
    }
  });
  while (heap->backed_bytes() < groups * group_bytes) nap(100000);
  device.join();
}

void a_writer_never_meets_the_limit_while_the_daemon_keeps_up() {
  constexpr u32 units = 36;
  RingWords host{};
  Ring ring{};
  ring.host = &host, ring.shift = min_shift, ring.limit = 1 << min_shift;
  for (u64 at = 0; at < 5 << min_shift; host.tail = at += units) {
    CHECK(at + units <= ring.limit && ring.limit <= at + (1 << min_shift));
    CHECK(reserve(ring, units, 1).at == at);
  }
  CHECK(ring.polls == 2 * 5 * 8);  // two for each
}

void the_first_look_comes_just_after_a_steady_answer() {
  constexpr u32 crossing = 2000;
  auto misses = [](u32& delay, u32 ready) {
    u32 count = 0;
    for (u32 call = 0; call < 900; call++) {
      u32 looks = 1 + (ready > delay ? (ready - delay + crossing - 1) / crossing : 0);
      count += looks > 1;
      delay = next_delay(delay, looks);
    }
    return count;
  };
  u32 delay = 0;
  for (u32 ready : {1500, 4000, 300}) {
    misses(delay, ready);
    CHECK(misses(delay, ready) == 100 && delay + 16 >= ready && delay < ready + 128);
  }
  misses(delay, 100000);
  CHECK(delay == 0);
}

}  // namespace

int main() {
  the_first_look_comes_just_after_a_steady_answer();
  a_writer_never_meets_the_limit_while_the_daemon_keeps_up();
  every_call_is_answered_once();
  a_stuck_function_is_answered_for();
  the_agent_backs_what_it_grants();
}
