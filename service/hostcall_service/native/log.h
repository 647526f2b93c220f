// A log holds what was drained from one ring: checksummed batches of frames, less their tags. It is
// one run of bytes cut into chunk files, each named for its offset, so old output can go a file at
// a time. docs/reference/store.md describes the format.
#pragma once

#include <hostcall/layout.h>

#include <filesystem>
#include <map>
#include <mutex>
#include <optional>
#include <span>
#include <vector>

#include "reading/ring_reader.h"

namespace hostcall {

// Raise this with any change to batches, frames, notes or job.json that an old reader would
// misread.
constexpr u32 store_format = 1;

// Counts of records since the job began.
struct Totals {
  u64 records = 0;
  u64 dropped = 0;    // by the device, for want of room
  u64 torn = 0;       // begun and never finished
  u64 discarded = 0;  // by the daemon, which could not write them

  // Records are numbered with the lost ones among them, so every kind of gap looks the same to a
  // reader: the next number is not the one that it expected.
  u64 sequence() const { return records + dropped + torn + discarded; }
};

// A batch is consecutive frames with no loss between them. An empty one records a loss, or
// begins a chunk early.
struct BatchHead {
  u32 magic;
  u32 head_checksum;  // of the rest of the head, seeded with its offset
  u64 body_checksum;
  u32 bytes;      // of frames
  u32 count;      // of records
  u64 position;   // in the ring, of the first frame
  Totals totals;  // with this batch

  u64 first_sequence() const { return totals.sequence() - count; }
  u64 end_position() const { return position + bytes / unit_payload; }
};
static_assert(sizeof(BatchHead) == batch_head_words * sizeof(u32));
constexpr u32 max_batch_bytes = 1 << 20;
constexpr u64 max_chunk_bytes = 16 << 20;

// What a head has as its `body_checksum`.
u64 frames_checksum(std::span<const u32> frames);

// A batch's head, and where in the log it lies.
struct Batch {
  u64 offset;
  BatchHead head;
  u64 end() const { return offset + sizeof(BatchHead) + head.bytes; }
};

// What a log is given to make a batch of.
struct NewBatch {
  std::span<u32> words;  // room for the head, and then the frames
  u64 position;
  u32 count;
  std::optional<u64> body_checksum = {};  // if the caller has it
};

// A place in a log: the next record's number, and the offset of a batch that is not after it.
struct Cursor {
  u64 offset = 0, sequence = 0;
};

// Which chunks a log has, and where it ends.
struct LogState {
  std::vector<u64> chunks;  // offsets, ascending
  u64 end = 0;
  u64 position = 0;  // in the ring, of what comes next
  Totals totals;
};

// A log as it stood at one moment.
class LogView {
 public:
  LogView(std::filesystem::path prefix, LogState state);
  LogView(const LogView&) = delete;
  ~LogView();

  const LogState& state() const { return state_; }

  // The first batch at or after `offset` whose head is intact.
  std::optional<Batch> batch_from(u64 offset);

  // False if the frames are damaged. Several threads may read batches that `batch_from` returned.
  bool read(const Batch& batch, std::vector<u32>& words) const;

  // The last batch for which `before` holds, given that it holds for all up to some point.
  template <class Predicate>
  std::optional<Batch> last_batch(Predicate before) {
    std::optional<Batch> found;
    for (size_t low = 0, high = state_.chunks.size(); low < high;) {
      size_t middle = (low + high) / 2;
      auto batch = batch_from(state_.chunks[middle]);
      if (batch && before(batch->head)) {
        found = batch;
        low = middle + 1;
      } else {
        high = middle;
      }
    }
    while (found) {
      auto next = batch_from(found->end());
      if (!next || !before(next->head)) break;
      found = next;
    }
    return found;
  }

 private:
  size_t chunk_of(u64 offset) const;
  int open_chunk(size_t chunk);

  std::filesystem::path prefix_;
  LogState state_;
  std::map<size_t, int> files_;
};

// The chunk files of one ring. One thread appends, and any may take views.
class Log {
 public:
  // Resumes from the files, leaving out a torn batch at their end. Nothing is written until
  // `append`. If they end before the record number `known`, the rest counts as lost.
  Log(std::filesystem::path prefix, u64 known);
  ~Log() { close(); }

  LogView view() const { return {prefix_, state()}; }
  LogState state() const;
  Totals totals() const;

  u64 end() const;

  // Writes batches that have no loss between them, and `totals` are as after the last. It begins a
  // new chunk if the last has `chunk_bytes`. Returns an errno, with nothing stored, or 0.
  int append(const std::vector<NewBatch>& batches, const Totals& totals, u64 chunk_bytes,
             u64 bytes_to_come = 0);
  void close();

  // Shows readers a loss that could not be written down.
  void count_loss(const Totals& totals);

  // Deletes the oldest chunk if it ends at or before `end`, and returns its size, or else zero. The
  // last chunk says where draining resumes, so it goes only if the log is `finished`.
  u64 evict(u64 end, bool finished);

  // Records that were stored, and are before the oldest batch that is left.
  u64 evicted() const;

 private:
  std::filesystem::path prefix_;
  mutable std::mutex mutex_;
  LogState state_;
  int file_ = -1;
  u64 reserved_ = 0;  // the offset up to which that file has its room on the disk
};

}  // namespace hostcall
