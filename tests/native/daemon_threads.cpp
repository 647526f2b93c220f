// Everything in the daemon that runs at once, fed by the device's own ring code.
#include <hostcall/print.h>

#include <fstream>

#include "../../hostcall/native/segment.h"
#include "output.h"
#include "poller.h"
#include "replay.h"
#include "support.h"

using namespace hostcall;

namespace {

constexpr u32 writers = 3, calls = 6000, notes = 200;  // calls of each writer
constexpr u32 early_calls = 2000;                      // more than a ring holds
constexpr u64 endless = 1ull << 50;

// ThreadSanitizer knows memory by its address. It can check the rings' protocol only if the
// writers use the daemon's own mapping.
u64 mapping_of(const std::string& name) {
  std::ifstream maps("/proc/self/maps");
  for (std::string line; std::getline(maps, line);)
    if (line.find("memfd:" + name) != line.npos) return std::stoull(line, nullptr, 16);
  fail("the segment is mapped", __FILE__, __LINE__);
}

enum class Loss { none, dropped, discarded, evicted };

struct Job {
  const Loss loss;
  std::array<std::shared_ptr<Log>, ring_count> logs;
  std::shared_ptr<Segment> segment;
  std::unique_ptr<JobSegment> own;
  std::unique_ptr<Context> context = std::make_unique<Context>();
  std::unique_ptr<Output> output;
  std::atomic<bool> finished = false;
  u64 printed = writers * calls;

  Job(const std::string& name, Loss loss, std::shared_ptr<WriteQuota> quota) : loss(loss) {
    std::filesystem::create_directory(name);
    for (u32 id = 0; id < ring_count; id++)
      logs[id] = std::make_shared<Log>(name + "/" + log_names[id], 0);
    int file = make_segment_file(name.c_str());
    segment = std::make_shared<Segment>(file, min_shift, job_limits, logs, quota);
    u64 address = mapping_of(name);
    own = std::make_unique<JobSegment>(file, min_shift);
    close(file);
    std::string image = own->context(address, endless, loss == Loss::dropped, false);
    std::memcpy(static_cast<void*>(context.get()), image.data(), image.size());
    output = std::make_unique<Output>(logs[print_ring]);
    output->formats.set(number_site, number_format);

    // With no thread to drain it yet, the ring is sure to close and to need reopening.
    if (loss == Loss::dropped) write(writers, early_calls), printed += early_calls;
  }

  void write(u32 writer, u32 count) {
    for (u32 i = 0; i < count; i++) {
      u32 number = writer * calls + i;
      Ring& ring = context->rings[print_ring];
      Room claimed{refused, 0};
      if (i % 3 == 0)
        print(*context, 2, number_format, reinterpret_cast<const char*>(&number));
      else if (i % 3 == 1 || !print_alone(ring, 1, number_site, {&number, 1}, claimed))
        print_known(ring, number_site, {&number, 1}, claimed);
      if (loss == Loss::dropped && i % 256 == 0) nap(100000);
    }
  }

  void run(Poller& poller) {
    std::vector<std::thread> threads;
    for (u32 i = 0; i < writers; i++) threads.emplace_back([this, i] { write(i, calls); });
    for (u32 i = 0; i < notes; i++) {
      CHECK(own->write_note(std::to_string(i)));
      output->formats.set(10 + i, "unused");
      if (i % 20 == 0) poller.remove(segment), segment->catch_up(), poller.add(segment);
      nap(100000);
    }
    for (auto& thread : threads) thread.join();

    Ring& ring = context->rings[print_ring];
    store(&ring.host->settled_head, ring.head & latch ? ring.cut : ring.head);
    store(&ring.host->settled_dropped, ring.dropped);
    JobState closed = JobState::closed;
    __atomic_store(&own->header().state, &closed, __ATOMIC_RELEASE);
    segment->finish();
    poller.remove(segment);
    finished = true;
  }

  // Returns how many records it saw.
  u64 follow(size_t budget) {
    u32 next[writers + 1]{};
    u64 seen = 0, lost = 0;
    for (Cursor cursor; !finished || cursor.sequence < printed;) {
      bool was_finished = finished;
      Page page = output->read(cursor, ~0ull, {}, true, budget);
      for_each_number(page, [&](u32 number) {
        CHECK(number / calls <= writers && number % calls >= next[number / calls]);
        next[number / calls] = number % calls + 1, seen++;
      });
      bool moved = page.next.offset > cursor.offset || page.next.sequence > cursor.sequence;
      CHECK(moved || !was_finished);
      lost += page.lost, cursor = page.next;
      CHECK(cursor.sequence == seen + lost);
      if (!moved) nap(500000);
    }
    CHECK(seen + lost == printed);
    CHECK(loss == Loss::evicted || seen == logs[print_ring]->totals().records);
    return seen;
  }

  // What requests and retention do to a running job.
  void inspect() {
    segment->catch_up_notes();
    CHECK(segment->fill(print_ring) <= 1 && !segment->corrupt(print_ring));
    CHECK(segment->problems()[note_ring].empty());
    Cursor middle = output->seek_sequence(logs[print_ring]->totals().sequence() / 2);
    CHECK(middle.offset <= logs[print_ring]->end() && output->unfinished(middle).empty());
    if (loss == Loss::evicted) logs[print_ring]->evict(~0ull, finished);
    CHECK(logs[print_ring]->evicted() <= printed);
  }

  void check() {
    Totals totals = logs[print_ring]->totals();
    CHECK(totals.sequence() == printed && !totals.torn);
    CHECK(totals.dropped == context->rings[print_ring].dropped);
    CHECK(bool(totals.dropped) == (loss == Loss::dropped));
    CHECK(bool(totals.discarded) == (loss == Loss::discarded));
    CHECK(bool(logs[print_ring]->evicted()) == (loss == Loss::evicted));
    // In pages so large that several threads format them.
    CHECK(follow(4 << 20) + logs[print_ring]->evicted() == totals.records);

    u32 count = 0;
    Replay{logs[note_ring]}.run([&](StoredFrame& frame) {
      CHECK(frame.body.bytes(frame.body.read<u32>()) == std::to_string(count++));
    });
    CHECK(count == notes);
  }
};

}  // namespace

int main() {
  int wake = eventfd(0, EFD_NONBLOCK);
  auto granted = std::make_shared<WriteQuota>(wake, 16 << 10, endless);
  auto spent = std::make_shared<WriteQuota>(wake, 16 << 10, endless);
  spent->grant(0, 64 << 10, 0, 0, 0);
  Job jobs[] = {{"whole", Loss::none, granted},
                {"dropping", Loss::dropped, granted},
                {"evicted", Loss::evicted, granted},
                {"discarding", Loss::discarded, spent}};

  Poller poller(2, wake);
  std::vector<std::thread> threads;
  for (Job& job : jobs) {
    poller.add(job.segment);
    threads.emplace_back([&] { job.run(poller); });
    for (size_t budget : {8 << 10, 1 << 20})
      threads.emplace_back([&job, budget] { job.follow(budget); });
  }
  std::atomic<bool> done = false;
  std::thread retention([&] {
    for (eventfd_t count; !done; nap(500000)) {
      eventfd_read(wake, &count);
      u64 written = granted->written();
      granted->grant(written, 32 << 10, 4096, 16 << 10, 0);
      spent->grant(spent->written(), (64 << 10) - long(spent->written()), 0, 0, over_store_bytes);
      CHECK(!granted->take_disk_error());
      poller.arm(), poller.working();
      for (Job& job : jobs) job.inspect();
    }
  });
  for (auto& thread : threads) thread.join();
  done = true;
  retention.join();
  poller.stop();
  for (Job& job : jobs) job.check();
}
