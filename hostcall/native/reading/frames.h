// Reading frames that have been copied out of a ring. A job wrote them, so every size in them is
// checked before it is used.
#pragma once

#include <hostcall/layout.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <span>
#include <string_view>
#include <vector>

namespace hostcall {

using Index = std::array<u32, 3>;

inline Index block_of(const FrameHead& head) {
  return {head.block_x, head.block_yz & 0xffff, head.block_yz >> 16};
}

inline Index thread_of(const FrameHead& head, u32 lane) {
  u32 linear = (head.warp & 1023) + lane;
  u32 width = (head.warp >> 10 & 1023) + 1, height = (head.warp >> 20 & 1023) + 1;
  if (linear < width) return {linear, 0, 0};
  return {linear % width, linear / width % height, linear / width / height};
}

// Takes words from the front of a span. Past its end it gives zeros, and remembers that.
struct WordReader {
  std::span<const u32> words;
  bool overrun = false;

  std::span<const u32> take(size_t count) {
    if (count > words.size()) {
      overrun = true;
      count = words.size();
    }
    auto taken = words.first(count);
    words = words.subspan(count);
    return taken;
  }

  template <class T>
  T read() {
    T value{};
    if (auto taken = take(sizeof(T) / 4); taken.size_bytes() == sizeof(T))
      std::memcpy(&value, taken.data(), sizeof(T));
    return value;
  }

  std::string_view bytes(u32 count) {
    auto taken = take((size_t(count) + 3) / 4);
    return {reinterpret_cast<const char*>(taken.data()),
            std::min<size_t>(count, taken.size_bytes())};
  }
};

// A frame, less its tags.
struct StoredFrame {
  FrameHead head;
  u64 position;  // in the ring
  WordReader body;
  std::span<const u32> following = {};  // the rest of its batch

  u32 count() const { return std::popcount(head.lanes); }

  // Of a frame of the heap ring.
  std::span<const Block> blocks() const {
    return {reinterpret_cast<const Block*>(body.words.data()),
            std::min<size_t>(count(), body.words.size() / unit_words)};
  }

  // One lane's row, once the shared part has been taken from `body`.
  std::span<const u32> row(u32 rank, u32 width, std::vector<u32>& scratch) const {
    if (width <= 1 || count() == 1)
      return body.words.subspan(rank * width * unit_words, width * unit_words);
    scratch.resize(width * unit_words);
    for (u32 column = 0; column < width; column++)
      std::memcpy(&scratch[column * unit_words],
                  &body.words[(column * count() + rank) * unit_words], unit_payload);
    return scratch;
  }

  // In units.
  u32 row_width() const { return count() ? body.words.size() / unit_words / count() : 0; }
};

// Calls `visit(frame)` for the frames of a batch that begins at `first` in the ring, until it
// returns false.
template <class Visit>
void for_each_frame(u64 first, std::span<const u32> words, Visit visit) {
  WordReader reader{words};
  for (u64 position = first; !reader.words.empty();) {
    auto head = reader.read<FrameHead>();
    if (head.units() < head_units) return;
    StoredFrame frame{
        head, position, {reader.take((head.units() - head_units) * unit_words)}, reader.words};
    if (reader.overrun || !visit(frame)) return;
    position += head.units();
  }
}

}  // namespace hostcall
