// Copying frames out of a ring. It trusts nothing there: bytes are copied out, then checked.
#pragma once

#include <hostcall/layout.h>

#include <optional>
#include <span>
#include <vector>

namespace hostcall {

// Small enough to stay in a core's cache between the copy, the checksum and the write, and to give
// a page of text many batches to format in parallel.
constexpr u32 batch_words = (128 << 10) / sizeof(u32);

// Left free before the frames, for the head that they get in a log.
constexpr u32 batch_head_words = 16;

// A ring that is this far ahead of its drain is in a flood.
constexpr u64 flood_units = 16 * batch_words / unit_words;

inline JobState state_of(const Header& header) {
  JobState state;
  __atomic_load(&header.state, &state, __ATOMIC_ACQUIRE);
  return state;
}

// Where a batch begins.
struct RingPlace {
  u64 position;
  u64 dropped;  // records, up to there

  bool operator==(const RingPlace&) const = default;
};

// Consecutive frames with no loss between them, as a log takes them.
struct CopiedBatch {
  RingPlace begin, end;
  u32 count;                    // of records
  bool garbage;                 // follows them
  std::optional<u64> checksum;  // of the frames, if that is done already

  u32 used;
  std::vector<u32> room = std::vector<u32>(batch_head_words + batch_words + 4096 * unit_words + 1);

  std::span<u32> words() { return {room.data(), used}; }
};

// What a writer that has died left unfinished.
struct Torn {
  u64 end;      // the position after it
  u64 records;  // at least
};

// One ring, for any number of threads. It changes nothing.
class RingReader {
 public:
  RingReader(const Header* header, RingId id, u32 job_shift);

  u64 capacity() const { return 1ull << shift_; }
  const Unit& unit(u64 position) const { return units_[position & (capacity() - 1)]; }
  bool written(u64 position) const {
    return (tag(position) & ~frame_start) == lap_tag(position, shift_);
  }
  bool starts_frame(u64 position) const {
    return tag(position) == (lap_tag(position, shift_) | frame_start);
  }
  // Whether a writer has come so far, though it may have left that unit of a frame out.
  bool reached(u64 position) const;

  // For a position with no whole frame. Nothing if no unit is written from there up to `limit`.
  std::optional<Torn> torn_at(u64 position, u64 limit) const;

  // Copies whole frames, until the batch has `enough_words`, which is `batch_words` at most.
  void copy(CopiedBatch& batch, RingPlace begin, u32 enough_words) const;

 private:
  enum class Found { frame, incomplete, garbage };

  std::optional<FrameHead> head_at(u64 position) const;
  Found copy_frame(u64 position, u32* out, FrameHead& head) const;
  Found copy_series(u64 position, u32* out, const FrameHead& head) const;
  Found copy_rest(u64 position, u32* out, u32 count) const;
  bool plausible(const FrameHead& head) const;
  u32 tag(u64 position) const { return __atomic_load_n(&unit(position).tag, __ATOMIC_ACQUIRE); }

  const RingId id_;
  const u32 shift_;
  const Unit* const units_;
};

}  // namespace hostcall
