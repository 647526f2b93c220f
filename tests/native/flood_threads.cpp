// A heap ring that is far ahead of its drain, with series among its frames.
#include <hostcall/platform.h>
#include <sys/eventfd.h>

#include "drain.h"
#include "replay.h"
#include "support.h"

using namespace hostcall;

namespace {

constexpr u32 shift = 18;
constexpr u64 capacity = 1 << shift, endless = 1ull << 50;

struct Rig {
  std::vector<Unit> memory = std::vector<Unit>(ring_offset(failure_ring, shift) / sizeof(Unit) + 8);
  Header* header = reinterpret_cast<Header*>((u64(memory.data()) + 127) / 128 * 128);
  std::shared_ptr<Log> log;
  WriteQuota quota{eventfd(0, EFD_NONBLOCK), 16 << 10, endless};
  RingDrain drain{header, heap_ring, shift, log, quota};
  u64 head = 0;
  u32 dropped = 0;
  Words expected;

  explicit Rig(const std::string& name) : log(std::make_shared<Log>("./" + name, 0)) {
    quota.grant(0, endless, 0, 0, 0);
  }

  // Writes the first `count` units, less those with a bit in `unwritten`.
  void put(const Words& frame, u32 count, u32 unwritten = 0) {
    u32 units = frame[0] & 0x1fff;
    while (head + units > load(&header->rings[heap_ring].tail) + capacity) nap(10000);
    auto* ring = reinterpret_cast<Unit*>(header) + ring_offset(heap_ring, shift) / sizeof(Unit);
    for (u32 i = 0; i < count; i++)
      if (const u32* words = &frame[i * unit_words]; i > 3 || !(unwritten >> i & 1))
        store_unit(&ring[(head + i) % capacity], words[0], words[1], words[2],
                   lap_tag(head + i, shift) | (i ? 0 : frame_start));
    head += units;
  }

  // Returns how many blocks it has.
  u32 write(Random& random, bool as_series, u32 unwritten = 0, u32 wrong_kind = 0) {
    FrameKind kind = random.one_in(2) ? FrameKind::malloc : FrameKind::free;
    u32 lanes = random.one_in(2) ? ~0u : random.lanes(), count = std::popcount(lanes);
    u32 size = random.below(1 << 16), step = random.below(1 << 16);
    u64 address = (random.below(1 << 22) << 32) - random.below(1 << 20) + (1ull << 40);
    dropped += random.one_in(5000);
    Words rows;
    for (u32 rank = 0; rank < count; rank++) {
      Block block = make_block(address + u64(rank) * step, size);
      rows.insert(rows.end(), {block.address_low, block.high, block.size_low});
    }
    if (random.one_in(2)) rows.resize((aligned_units(count) - head_units) * unit_words);
    Words frame = make_frame(kind, 7, lanes, rows, dropped);
    if (!unwritten && !wrong_kind) expected.insert(expected.end(), frame.begin(), frame.end());
    if (!as_series) return put(frame, head_units + count), count;
    rows[1] = u32(address >> 32) | (wrong_kind ? wrong_kind : u32(kind)) << 24;
    rows[2] = step << 16 | size;
    put(make_frame(FrameKind::series, 7, lanes, rows, dropped), series_units, unwritten);
    return count;
  }

  void write_until(Random& random, u64 position) {
    while (head < position) write(random, random.one_in(2));
  }

  Words stored() const {
    Words all, words;
    LogView view = log->view();
    for (auto batch = view.batch_from(0); batch; batch = view.batch_from(batch->end())) {
      CHECK(view.read(*batch, words));
      all.insert(all.end(), words.begin(), words.end());
    }
    return all;
  }

  Words replayed() const {
    Words all;
    Replay replay{log};
    for (u64 end : {log->end() / 3, ~0ull}) {
      replay.run(
          [&](StoredFrame& frame) {
            auto* head = reinterpret_cast<const u32*>(&frame.head);
            all.insert(all.end(), head, head + head_units * unit_words);
            all.insert(all.end(), frame.body.words.begin(), frame.body.words.end());
          },
          end);
      CHECK(replay.behind() == (end != ~0ull));
    }
    CHECK(replay.missing == dropped);
    return all;
  }
};

void laps_with_a_quota_that_runs_out(Random& random) {
  Rig rig("laps");
  rig.write_until(random, capacity - 100);
  CHECK(rig.drain.fill() > 0.99);
  std::atomic<bool> written = false;
  std::thread writer([&] { rig.write_until(random, 4 * capacity), written = true; });
  for (u32 turn = 1; !written; turn++) {
    if (turn % 20 == 0)
      rig.quota.grant(rig.quota.written(), 0, 0, 0, 0), rig.drain.pass(), nap(3000000);
    rig.quota.grant(rig.quota.written(), endless, 0, 0, 0);
    rig.drain.pass();
  }
  writer.join();
  rig.drain.catch_up();
  CHECK(rig.stored() == rig.expected && rig.log->totals().dropped == rig.dropped);
  CHECK(rig.log->state().position == rig.head && rig.replayed() == rig.expected);
}

void batches_that_are_read_ahead_are_the_same(Random& random) {
  Rig rig("ahead");
  rig.write_until(random, capacity - 100);
  RingReader ring(rig.header, heap_ring, shift);
  ReadAhead ahead(ring);
  CopiedBatch own;
  ahead.start({});
  auto taken = ahead.take({});
  if (taken.empty()) return CHECK(std::thread::hardware_concurrency() == 1);
  ring.copy(own, {}, batch_words);
  CopiedBatch* batch = &taken[0];
  auto frames = own.words().subspan(batch_head_words);
  CHECK(std::ranges::equal(frames, batch->words().subspan(batch_head_words)));
  CHECK(batch->end == own.end && batch->count == own.count);
  RingPlace next = taken.back().end;
  CHECK(ahead.take({next.position, next.dropped + 1}).empty() && ahead.take(next).empty());
}

void a_torn_series(Random& random) {
  Rig rig("torn" + std::to_string(current_seed));
  u32 unwritten = 1 + random.below(14);
  rig.write(random, true);
  u32 count = rig.write(random, true, unwritten);
  rig.write(random, true);
  rig.drain.ignore_quota();
  rig.drain.sweep();
  CHECK(rig.stored() == rig.expected && rig.log->totals().torn == (unwritten & 1 ? 1 : count));
}

void a_series_of_another_kind(Random& random) {
  Rig rig("kind" + std::to_string(current_seed));
  rig.write(random, true);
  rig.write(random, true, 0, u32(FrameKind::failure) + current_seed);
  rig.drain.catch_up();
  CHECK(rig.stored() == rig.expected && rig.drain.corrupt());
}

}  // namespace

int main() {
  for_each_seed(1, laps_with_a_quota_that_runs_out);
  for_each_seed(1, batches_that_are_read_ahead_are_the_same);
  for_each_seed(12, a_torn_series);
  for_each_seed(3, a_series_of_another_kind);
}
