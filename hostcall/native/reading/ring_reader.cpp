#include "ring_reader.h"

#include <algorithm>
#include <bit>
#include <cstring>

namespace hostcall {

constexpr u32 units_ahead = 512;  // past the page, at whose end the processor's own fetching stops

RingReader::RingReader(const Header* header, RingId id, u32 job_shift)
    : id_(id),
      shift_(ring_shift(id, job_shift)),
      units_(reinterpret_cast<const Unit*>(reinterpret_cast<const char*>(header) +
                                           ring_offset(id, job_shift))) {}

bool RingReader::reached(u64 position) const {
  for (u64 at = position; at < position + (id_ == heap_ring ? aligned_units(32) : 1); at++)
    if (written(at)) return true;
  return false;
}

bool RingReader::plausible(const FrameHead& head) const {
  if (head.units() < head_units || head.units() > max_frame_units(shift_)) return false;
  switch (head.kind()) {
    case FrameKind::print:
    case FrameKind::print_known: return id_ == print_ring && head.lanes;
    case FrameKind::malloc:
    case FrameKind::free:
    case FrameKind::series:  // programs that were built earlier do not round the room up
      return id_ == heap_ring && (head.units() == head_units + std::popcount(head.lanes) ||
                                  head.units() == aligned_units(std::popcount(head.lanes)));
    case FrameKind::failure: return id_ == failure_ring && head.units() > head_units;
    case FrameKind::note: return id_ == note_ring && head.units() > head_units;
  }
  return false;
}

std::optional<FrameHead> RingReader::head_at(u64 position) const {
  if (!starts_frame(position)) return std::nullopt;
  FrameHead head{};
  std::memcpy(static_cast<void*>(&head), &unit(position), unit_payload);
  return plausible(head) ? std::optional(head) : std::nullopt;
}

std::optional<Torn> RingReader::torn_at(u64 position, u64 limit) const {
  if (auto head = head_at(position))
    return Torn{position + head->units(), u64(std::popcount(head->lanes))};
  u64 next = position + 1, end = written(position) ? next : 0;
  for (; next < limit && !starts_frame(next); next++)
    if (written(next)) end = next + 1;
  if (next == limit) next = end;
  // Without a head, all we know is that there was one.
  return next ? std::optional(Torn{next, 1}) : std::nullopt;
}

void RingReader::copy(CopiedBatch& batch, RingPlace begin, u32 enough_words) const {
  RingPlace at = begin;
  u32 used = batch_head_words, count = 0;
  Found found = Found::frame;
  for (FrameHead head; used < enough_words;) {
    if ((found = copy_frame(at.position, &batch.room[used], head)) != Found::frame) break;
    // Warps read the count at different times, so it can step back.
    if (int newly = head.dropped - u32(at.dropped); newly > 0) {
      if (at.position != begin.position) break;
      at.dropped += newly;
    }
    used += head.units() * unit_words;
    count += std::popcount(head.lanes);
    at.position += head.units();
  }
  batch.begin = begin;
  batch.end = at;
  batch.count = count;
  batch.garbage = found == Found::garbage;
  batch.checksum.reset();
  batch.used = used;
}

RingReader::Found RingReader::copy_frame(u64 position, u32* out, FrameHead& head) const {
  if (!written(position)) return Found::incomplete;
  std::memcpy(out, &unit(position), unit_payload);
  std::memcpy(static_cast<void*>(&head), out, unit_payload);
  if (!starts_frame(position) || !plausible(head)) return Found::garbage;
  if (id_ != heap_ring) return copy_rest(position, out, head.units());
  u32 used = head_units + std::popcount(head.lanes);
  Found found = head.kind() == FrameKind::series ? copy_series(position, out, head)
                                                 : copy_rest(position, out, used);
  std::fill(out + used * unit_words, out + head.units() * unit_words, 0);
  return found;
}

// Makes the frame that it stands for.
RingReader::Found RingReader::copy_series(u64 position, u32* out, const FrameHead& head) const {
  if (!head.lanes) return Found::garbage;
  if (Found found = copy_rest(position, out, series_units); found != Found::frame) return found;
  u32* rows = out + head_units * unit_words;
  Series series;
  std::memcpy(&series, rows, sizeof series);
  if (series.kind() != FrameKind::malloc && series.kind() != FrameKind::free) return Found::garbage;
  out[0] = frame_label(head.units(), series.kind(), head.site());
  for (u32 rank = 0, count = std::popcount(head.lanes); rank < count; rank++) {
    Block block = series.block(rank);
    std::memcpy(rows + rank * unit_words, &block, sizeof block);
  }
  __builtin_prefetch(&unit(position + 8 * head.units()));
  return Found::frame;
}

// All but the first of `count` units. It writes one word past them.
RingReader::Found RingReader::copy_rest(u64 position, u32* out, u32 count) const {
  for (u64 at = position + 1, end = position + count; at < end;) {
    u64 lap_end = std::min(end, (at | (capacity() - 1)) + 1);
    u32 wanted = lap_tag(at, shift_);
    const Unit *next = &unit(at), *last = next + (lap_end - at);
    for (const Unit* later = next; later < last; later += 4)
      __builtin_prefetch(later + units_ahead, 0, 2);
    for (; next < last; next++) {
      if (u32 found = __atomic_load_n(&next->tag, __ATOMIC_ACQUIRE); found != wanted)
        return found == (wanted | frame_start) ? Found::garbage : Found::incomplete;
      out += unit_words;
      std::memcpy(out, next, sizeof(Unit));  // the next unit covers the tag
    }
    at = lap_end;
  }
  return Found::frame;
}

}  // namespace hostcall
