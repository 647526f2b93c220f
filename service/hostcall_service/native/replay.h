// Going through a log's frames in order.
#pragma once

#include <future>
#include <memory>

#include "log.h"
#include "reading/frames.h"

namespace hostcall {

// Consecutive batches that have been read and checked.
struct ReadBatches {
  static constexpr u64 enough_bytes = 1 << 20;  // to be worth a thread's start

  // A batch's frames are no use unless it is `intact`.
  struct Entry {
    Batch batch;
    bool intact;
    std::vector<u32> words;
  };

  std::vector<Entry> entries;  // of which the first `count` are in use
  size_t count = 0;
  std::optional<Batch> next;

  // Reads from `first`, up to the offset `end` at most.
  void read(LogView& view, std::optional<Batch> first, u64 end) {
    count = 0;
    for (next = first; next && next->offset < std::min(end, first->offset + enough_bytes);
         next = view.batch_from(next->end())) {
      if (count == entries.size()) entries.emplace_back();
      Entry& entry = entries[count++];
      entry.batch = *next;
      entry.intact = view.read(*next, entry.words);
    }
  }
};

// Goes through a log once, a piece at each call. One thread at a time.
struct Replay {
  std::shared_ptr<Log> log;
  u64 offset = 0;
  u64 sequence = 0;
  u64 missing = 0;  // records that were lost or are damaged

  bool behind() const { return sequence < log->totals().sequence() || offset < log->end(); }

  // Calls `visit(frame)` for each new frame in the batches before the offset `end`. Where there are
  // many, a second thread reads them ahead.
  template <class Visit>
  void run(Visit visit, u64 end = ~0ull) {
    LogView view = log->view();
    ReadBatches now, later;
    for (now.read(view, view.batch_from(offset), end); now.next && now.next->offset < end;) {
      auto reading = std::async([&] { later.read(view, now.next, end); });
      visit_batches(now, visit);
      reading.get();
      std::swap(now, later);
    }
    visit_batches(now, visit);
    offset = std::max(offset, now.next ? now.next->offset : view.state().end);
    if (u64 last = view.state().totals.sequence(); !now.next && last > sequence) {
      missing += last - sequence;
      sequence = last;
    }
  }

  template <class Visit>
  void visit_batches(const ReadBatches& batches, Visit& visit) {
    for (const auto& [batch, intact, words] : std::span(batches.entries).first(batches.count)) {
      if (intact)
        for_each_frame(batch.head.position, words, [&](StoredFrame& frame) {
          visit(frame);
          return true;
        });
      missing += batch.head.totals.sequence() - sequence - (intact ? batch.head.count : 0);
      offset = batch.end();
      sequence = batch.head.totals.sequence();
    }
  }
};

}  // namespace hostcall
