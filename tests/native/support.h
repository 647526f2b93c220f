// What the native test programs share. test_sanitizers.py runs each in an empty folder.
#pragma once

#include <hostcall/layout.h>
#include <sys/mman.h>
#include <unistd.h>

#include <bit>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <vector>

#include "../../service/hostcall_service/native/checksum.h"

#define CHECK(condition) ((condition) ? void() : hostcall::fail(#condition, __FILE__, __LINE__))

namespace hostcall {

inline u64 current_seed = 0;

[[noreturn]] inline void fail(const char* condition, const char* file, int line) {
  std::fprintf(stderr, "%s:%d: with seed %llu, not true: %s\n", file, line, current_seed,
               condition);
  std::_Exit(1);
}

// SplitMix64. The standard distributions differ between libraries, and a seed must not.
struct Random {
  u64 state;

  u64 next() {
    u64 z = state += 0x9e3779b97f4a7c15;
    z = (z ^ z >> 30) * 0xbf58476d1ce4e5b9;
    z = (z ^ z >> 27) * 0x94d049bb133111eb;
    return z ^ z >> 31;
  }
  u64 below(u64 limit) { return next() % limit; }
  bool one_in(u64 count) { return !below(count); }

  // Of any magnitude, and often near zero from either side.
  u64 edgy() {
    u64 value = next();
    value >>= below(64);
    return one_in(3) ? ~value : value;
  }

  u32 lanes() {
    u32 some = edgy();
    return some ? some : 1;
  }

  template <class T, size_t count>
  T pick(const T (&choices)[count]) {
    return choices[below(count)];
  }
};

// Stands in for XXH64, which the daemon has from Python. Sizes are multiples of four bytes.
inline u64 simple_checksum(const void* data, size_t size, u64 seed) {
  u64 sum = Random{seed}.next() ^ size;
  for (size_t at = 0; at < size; at += 4) {
    u32 word;
    std::memcpy(&word, static_cast<const char*>(data) + at, 4);
    sum = (sum ^ word) * 0x9e3779b97f4a7c15;
    sum ^= sum >> 32;
  }
  return sum;
}
inline const bool checksum_is_set = (checksum = simple_checksum);

inline void for_each_seed(u64 count, void (*test)(Random&)) {
  for (current_seed = 0; current_seed < count; current_seed++) {
    Random random{current_seed};
    test(random);
  }
}

inline int make_segment_file(const char* name) {
  int file = memfd_create(name, 0);
  CHECK(file >= 0 && !ftruncate(file, segment_bytes(min_shift)));
  return file;
}

constexpr JobLimits job_limits{64 << 10, 4096, max_sites};
constexpr const char* log_names[ring_count] = {"print", "heap", "failure", "note"};

using Words = std::vector<u32>;

// A frame as a log holds it. `body` is whole units.
inline Words make_frame(FrameKind kind, u32 site, u32 lanes, const Words& body, u32 dropped = 0) {
  Words words(head_units * unit_words);
  words[0] = frame_label(head_units + body.size() / unit_words, kind, site);
  words[1] = lanes, words[2] = dropped;
  words.insert(words.end(), body.begin(), body.end());
  return words;
}

// A frame whose lanes print `first`, `first + 1` and so on.
constexpr u32 number_site = 1;
constexpr const char* number_format = "%u\n";

inline Words number_frame(u32 first, u32 lanes, u32 dropped = 0) {
  Words rows(std::popcount(lanes) * unit_words);
  for (size_t at = 0; at < rows.size(); at += unit_words) rows[at] = first++;
  return make_frame(FrameKind::print_known, number_site, lanes, rows, dropped);
}

// Calls `visit(number)` for each call in a page that has records. Other text gives ~0.
void for_each_number(const auto& page, auto visit) {
  for (const auto& part : page.parts) {
    const char* text = part.text.view().data();
    u32 at = 0;
    for (const auto& record : part.records) {
      CHECK(at <= record.end && record.end <= part.text.size());
      u32 number = 0;
      for (; at < record.end && u8(text[at] - '0') <= 9; at++)
        number = number * 10 + text[at] - '0';
      visit(at + 1 == record.end && text[at] == '\n' ? number : ~0u);
      at = record.end;
    }
    CHECK(at == part.text.size());
  }
}

}  // namespace hostcall
