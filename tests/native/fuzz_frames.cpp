// The drain, and the readers of what it stores, against sound, torn and damaged segments.
#include "drain.h"
#include "ledger.h"
#include "output.h"
#include "replay.h"
#include "support.h"

using namespace hostcall;

namespace {

// A segment, with the test in the place of the job and its device.
struct Rig {
  int file = make_segment_file("segment");
  char* memory = static_cast<char*>(
      mmap(nullptr, segment_bytes(min_shift), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0));
  Header& header = *reinterpret_cast<Header*>(memory);
  std::array<std::shared_ptr<Log>, ring_count> logs;
  std::unique_ptr<Segment> segment;
  u64 heads[ring_count]{};
  u32 dropped = 0, numbers = 0;
  Words expected;  // the numbers that must arrive

  Rig() {
    std::filesystem::create_directory("logs");
    attach();
  }

  ~Rig() {
    munmap(memory, segment_bytes(min_shift));
    close(file);
    std::filesystem::remove_all("logs");
  }

  // As a daemon does when it starts.
  void attach() {
    for (u32 id = 0; id < ring_count; id++)
      logs[id] = std::make_shared<Log>(std::string("logs/") + log_names[id], 0);
    auto quota = std::make_shared<WriteQuota>(-1, 32 << 10, 1 << 30);
    quota->grant(0, 1l << 40, 0, 1l << 40, 0);
    segment = std::make_unique<Segment>(file, min_shift, job_limits, logs, quota);
  }

  Unit& unit(u32 ring, u64 position) {
    auto* units = reinterpret_cast<Unit*>(memory + ring_offset(ring, min_shift));
    return units[position % (1u << ring_shift(ring, min_shift))];
  }

  // Leaves out the units that have a bit in `unwritten`.
  void put(u32 ring, const Words& frame, u64 unwritten = 0) {
    for (size_t at = 0; at < frame.size(); at += unit_words, unwritten >>= 1) {
      u64 position = heads[ring]++;
      u32 tag = lap_tag(position, ring_shift(ring, min_shift)) | (at ? 0 : frame_start);
      if (!(unwritten & 1)) unit(ring, position) = {{frame[at], frame[at + 1], frame[at + 2]}, tag};
    }
  }

  void print(u32 lanes) {
    put(print_ring, number_frame(numbers, lanes, dropped));
    for (int i = std::popcount(lanes); i--;) expected.push_back(numbers++);
  }

  void drain() {
    for (u32 passes = 0; segment->pass(); passes++) CHECK(passes < 1 << min_shift);
  }

  // Sound frames and drops, for up to a few laps. The last of them are left in the ring.
  void warm_up(Random& random) {
    for (u32 bursts = random.below(12); bursts--;) {
      drain();
      if (random.one_in(8)) attach();
      for (u32 frames = random.below(80); frames--;) {
        if (random.one_in(30)) dropped += random.below(1000);
        print(random.lanes());
      }
    }
    print(1);
  }

  void close_job() {
    header.rings[print_ring].settled_head = heads[print_ring];
    header.rings[print_ring].settled_dropped = dropped;
    header.state = JobState::closed;
  }

  Totals totals() const { return logs[print_ring]->totals(); }

  Words read_numbers(Random& random) {
    Output output(logs[print_ring]);
    output.formats.set(number_site, number_format);
    Words found;
    u64 lost = 0;
    for (Cursor cursor; cursor.sequence < totals().sequence();) {
      Page page = output.read(cursor, ~0ull, {}, true, 4096 << random.below(10));
      for_each_number(page, [&](u32 number) { found.push_back(number); });
      CHECK(page.next.offset > cursor.offset || page.next.sequence > cursor.sequence);
      lost += page.lost, cursor = page.next;
      CHECK(cursor.sequence == found.size() + lost);
    }
    CHECK(found.size() == totals().records && found.size() + lost == totals().sequence());
    for (Warp warp : output.unfinished(output.seek_sequence(totals().sequence() / 2)))
      CHECK(warp[4]);
    return found;
  }

  // Takes each ring's frames apart as the daemon does.
  void replay() {
    Ledger ledger(1000);
    for (u32 id = 0; id < ring_count; id++) {
      Replay replay{logs[id]};
      u64 records = 0;
      replay.run([&](StoredFrame& frame) {
        records += frame.count();
        if (id == heap_ring) ledger.apply(frame, {0, 1, 2});
        if (id == note_ring) frame.body.bytes(frame.body.read<u32>());
        if (id != failure_ring) return;
        Format format;
        Text text;
        Words scratch;
        frame.body.read<Failure>();
        take_inline_format(frame, format);
        for (u32 rank = 0; rank < frame.count(); rank++)
          format.render(frame.row(rank, frame.row_width(), scratch), text);
      });
      Totals totals = logs[id]->totals();
      CHECK(!replay.behind() && records == totals.records);
      CHECK(records <= totals.sequence() && records + replay.missing == totals.sequence());
    }
    u64 leaked = 0;
    for (const Leak& leak : ledger.leaks(0, 0)) leaked += leak.blocks;
    CHECK(leaked == ledger.live_blocks() && leaked <= 1000);
  }

  // After damage, this is all that is promised.
  void check_that_the_sound_part_arrives(Random& random) {
    drain();
    for (u32 id = 0; id < ring_count; id++) CHECK(segment->fill(id) <= 1);
    segment->finish();
    CHECK(!segment->pass());
    Words found = read_numbers(random);
    CHECK(found.size() >= expected.size());
    found.resize(expected.size());
    CHECK(found == expected);
    replay();
  }
};

// The head suits the ring, so the body reaches the readers.
Words arbitrary_frame(Random& random, u32 ring) {
  u32 lanes = random.lanes();
  Words body((ring == heap_ring ? std::popcount(lanes) : 1 + random.below(60)) * unit_words);
  for (u32& word : body) word = random.one_in(2) ? random.below(4) : random.edgy();
  u32 format_at = ring == failure_ring ? unit_words : 0;
  if (ring != heap_ring && body.size() > format_at + 4 && !random.one_in(4)) {
    body[format_at] = 12;
    std::memcpy(&body[format_at + 1], "%s %lx %ls%g", 12);
  }
  using enum FrameKind;
  constexpr FrameKind kinds[][2] = {
      {print, print_known}, {malloc, free}, {failure, failure}, {note, note}};
  FrameKind kind = random.pick(kinds[ring]);
  Words frame = make_frame(kind, random.one_in(50) ? 65535 : random.below(4), lanes, body);
  for (u32 at = unit_words; at < head_units * unit_words; at++) frame[at] = random.edgy();
  return frame;
}

void sound_frames(Random& random) {
  Rig rig;
  rig.warm_up(random);
  rig.dropped += random.below(3);
  rig.close_job();
  rig.segment->finish();
  CHECK(rig.read_numbers(random) == rig.expected);
  CHECK(rig.totals().dropped == rig.dropped && !rig.totals().torn);
}

void drops_after_a_ring_that_is_exactly_full(Random& random) {
  Rig rig;
  while (rig.heads[print_ring] < 1 << min_shift) rig.print(1);
  CHECK(rig.segment->fill(print_ring) == 1);
  rig.dropped = 7;
  rig.close_job();
  rig.segment->finish();
  CHECK(rig.read_numbers(random) == rig.expected && rig.totals().dropped == 7);
}

void torn_frame(Random& random) {
  Rig rig;
  rig.warm_up(random);
  Words before = rig.expected;
  u32 lanes = random.lanes(), count = std::popcount(lanes);
  u64 unwritten = 1ull << random.below(head_units + count);
  if (random.one_in(2)) unwritten |= random.edgy();
  rig.put(print_ring, number_frame(1 << 30, lanes, rig.dropped), unwritten);
  for (u32 frames = 1 + random.below(10); frames--;) rig.print(random.lanes());

  rig.drain();
  CHECK(rig.read_numbers(random) == before && !rig.totals().torn);  // the warp may yet go on
  if (random.one_in(2))
    rig.segment->finish();
  else
    rig.header.state = JobState::context_dead, rig.drain();
  CHECK(rig.read_numbers(random) == rig.expected);
  CHECK(rig.totals().torn == (unwritten & 1 ? 1 : count) && rig.header.swept);
}

void damaged_frames(Random& random) {
  Rig rig;
  rig.warm_up(random);
  for (u32 ring = 0; ring < ring_count; ring++) {
    u64 start = rig.heads[ring];
    for (u32 frames = 1 + random.below(15); frames--;) {
      u64 head = rig.heads[ring];
      rig.put(ring, arbitrary_frame(random, ring));
      if (!random.one_in(8)) continue;
      u32& word = rig.unit(ring, head).words[random.below(unit_words)];
      word ^= 1u << random.below(32);
    }
    for (u32 strays = random.below(3); strays--;) {
      Unit& unit = rig.unit(ring, start + random.below(rig.heads[ring] - start));
      u32& word = random.one_in(2) ? unit.tag : unit.words[random.below(unit_words)];
      word = random.one_in(2) ? word ^ 1u << random.below(4) : random.edgy();
    }
  }
  rig.check_that_the_sound_part_arrives(random);
}

void damaged_header(Random& random) {
  Rig rig;
  rig.warm_up(random);
  rig.drain();
  for (u32 strays = 1 + random.below(12); strays--;) {
    RingWords& ring = rig.header.rings[random.below(ring_count)];
    u64* word = random.pick({&ring.tail, &ring.counted, &ring.sequence, &ring.discarded,
                             &ring.settled_head, &ring.settled_dropped, &ring.overflowed});
    *word = random.edgy();
  }
  if (random.one_in(8)) std::memset(rig.memory, random.pick({0xff, 0x7f}), header_bytes);
  rig.header.state = JobState(random.below(4));
  if (random.one_in(2)) rig.attach();
  rig.drain();
  for (u32 ring = 0; ring < ring_count; ring++) rig.put(ring, arbitrary_frame(random, ring));
  rig.check_that_the_sound_part_arrives(random);
}

}  // namespace

int main() {
  for_each_seed(20, sound_frames);
  for_each_seed(1, drops_after_a_ring_that_is_exactly_full);
  for_each_seed(40, torn_frame);
  for_each_seed(100, damaged_frames);
  for_each_seed(60, damaged_header);
}
