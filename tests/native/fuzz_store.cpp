// The store's readers against damaged files. A record's text is its own number, so a page shows
// whether its gap was counted right. Exactly the batches that no damage has touched must be read.
#include <fcntl.h>

#include "output.h"
#include "replay.h"
#include "support.h"

using namespace hostcall;

namespace {

struct Written {
  u64 offset, end;      // in the log
  u64 position, first;  // in the ring, and its first record's number
  u32 count;
  bool sound = true;
};

struct Store {
  std::shared_ptr<Log> log;
  std::vector<Written> batches;
  Totals totals;
  u64 position = 0;

  Store() {
    std::filesystem::create_directory("logs");
    reopen();
  }
  ~Store() { std::filesystem::remove_all("logs"); }

  void reopen() { log = std::make_shared<Log>("logs/print", totals.sequence()); }

  void append(Random& random, u32 frames, u64 chunk_bytes) {
    Words words(batch_head_words);
    u64 first = totals.sequence(), offset = log->end();
    while (frames--) {
      u32 lanes = random.lanes();
      Words frame = number_frame(totals.sequence(), lanes);
      words.insert(words.end(), frame.begin(), frame.end());
      totals.records += std::popcount(lanes);
    }
    u32 count = totals.sequence() - first;
    CHECK(!log->append({NewBatch{words, position, count}}, totals, chunk_bytes));
    batches.push_back({offset, log->end(), position, first, count});
    position += (words.size() - batch_head_words) / unit_words;
  }

  void spoil(u64 from, u64 to) {
    for (Written& batch : batches) batch.sound &= batch.end <= from || to <= batch.offset;
  }

  void damage(Random& random) {
    LogState state = log->state();
    if (state.chunks.empty()) return;
    size_t chunk = random.below(state.chunks.size());
    u64 start = state.chunks[chunk];
    char path[32];
    std::snprintf(path, sizeof path, "logs/print.%016llx", start);
    int file = open(path, O_RDWR);
    if (file < 0) return;
    u64 size = lseek(file, 0, SEEK_END), at = size ? random.below(size) : 0;
    switch (random.below(6)) {
      case 0: CHECK(!ftruncate(file, at)), spoil(start + at, start + size); break;
      case 1: CHECK(!unlink(path)), spoil(start, start + size); break;
      case 2:
        while (log->evict(start + size, true)) {
        }
        state = log->state();
        spoil(0, state.chunks.empty() ? state.end : state.chunks[0]);
        break;
      case 3: at %= sizeof(BatchHead); [[fallthrough]];
      default:
        if (u8 byte; pread(file, &byte, 1, at) == 1) {
          byte ^= 1 << random.below(8);
          CHECK(pwrite(file, &byte, 1, at) == 1), spoil(start + at, start + at + 1);
        }
    }
    close(file);
  }

  Words survivors(Cursor from) const {
    Words numbers;
    for (const Written& batch : batches)
      if (batch.sound && batch.offset >= from.offset)
        for (u64 n = std::max(batch.first, from.sequence); n < batch.first + batch.count; n++)
          numbers.push_back(n);
    return numbers;
  }

  Words read(Random& random, Output& output, Cursor cursor) const {
    Words numbers;
    while (cursor.sequence < totals.sequence()) {
      size_t budget = 256 << random.below(15), size = 0;
      Page page = output.read(cursor, ~0ull, {}, true, budget);
      u64 next = cursor.sequence + page.lost;
      for_each_number(page,
                      [&](u32 number) { CHECK(number == next++), numbers.push_back(number); });
      for (const Part& part : page.parts) size += part.size();
      CHECK(size < budget + 2 * sizeof(Record));  // the last call may pass it
      CHECK(page.next.sequence == next);
      CHECK(page.next.offset > cursor.offset || next > cursor.sequence);
      cursor = page.next;
    }
    return numbers;
  }

  void check(Random& random) const {
    Output output(log);
    output.formats.set(number_site, number_format);
    Words all = survivors({});
    CHECK(log->totals().sequence() == totals.sequence());
    CHECK(read(random, output, {}) == all);

    Replay replay{log};
    Words replayed;
    for (u32 slices = 0; replay.behind(); slices++) {
      CHECK(slices <= 2 * batches.size());
      replay.run(
          [&](StoredFrame& frame) {
            for (u32 i = frame.count(); i--;) replayed.push_back(frame.body.take(unit_words)[0]);
          },
          replay.offset + 1 + random.below(1 << 15));
    }
    CHECK(replayed == all && all.size() + replay.missing == totals.sequence());

    u64 sequence = random.below(totals.sequence() + 2);
    CHECK(read(random, output, output.seek_sequence(sequence)) == survivors({0, sequence}));

    const Written& sought = batches[random.below(batches.size())];
    Cursor cursor = output.seek_position(sought.position);
    if (sought.sound && sought.count) CHECK(cursor.sequence <= sought.first);
    if (all.size() == totals.records)
      CHECK(survivors(cursor) == survivors({sought.offset, sought.first}));

    // A client holds its cursor, and may send any.
    cursor = {random.one_in(4) ? random.edgy() : random.below(batches.back().end), sequence};
    CHECK(read(random, output, cursor) == survivors(cursor));
    cursor.sequence = ~random.below(4);
    for_each_number(output.read(cursor, random.edgy(), {}, true, 4096), [](u32) { CHECK(false); });
  }
};

void damaged_log(Random& random) {
  Store store;
  u64 chunk_bytes = 256 << random.below(8);
  for (u32 count = 1 + random.below(40); count--;) {
    if (random.one_in(5)) store.totals.dropped += random.below(100);
    store.append(random, random.below(8), chunk_bytes);
  }
  for (u32 count = random.below(4); count--;) store.damage(random);
  if (random.one_in(2)) store.reopen();
  store.check(random);
}

// Enough for a page to be formatted by several threads.
void damaged_large_log(Random& random) {
  Store store;
  for (u32 count = 12; count--;) store.append(random, 300, 256 << 10);
  store.damage(random);
  store.check(random);
}

void writing_resumes_after_a_torn_batch(Random& random) {
  Store store;
  for (u32 count = random.below(5); count--;) store.append(random, 3, max_chunk_bytes);
  Totals before = store.totals;
  store.append(random, 3, max_chunk_bytes);
  Written torn = store.batches.back();
  CHECK(
      !truncate("logs/print.0000000000000000", torn.offset + random.below(torn.end - torn.offset)));
  store.batches.pop_back();
  store.totals = before, store.position = torn.position;
  store.reopen();
  CHECK(store.log->end() == torn.offset && store.log->state().position == torn.position);
  store.append(random, 1, max_chunk_bytes);
  store.reopen();
  store.check(random);
}

}  // namespace

int main() {
  for_each_seed(60, damaged_log);
  for_each_seed(3, damaged_large_log);
  for_each_seed(20, writing_resumes_after_a_torn_batch);
}
