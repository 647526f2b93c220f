#include "texts.h"

#include <time.h>

#include <algorithm>

namespace hostcall {
namespace {

// A frame in a stack's text.
struct StoredFrame {
  u32 file, function, line, native;
};

}  // namespace

u64 unix_now() {
  timespec time;
  clock_gettime(CLOCK_REALTIME, &time);
  return time.tv_sec * 1'000'000'000ull + time.tv_nsec;
}

u32 Texts::position_of(const std::string& text) {
  auto [found, added] = names_.try_emplace(text);
  if (added) found->second = add(text.data(), std::min<size_t>(text.size(), longest_name), name);
  return found->second;
}

u32 Texts::position_of(const Stack& given) {
  auto [found, added] = stacks_.try_emplace(given.key());
  if (!added) return found->second;
  std::vector<StoredFrame> stored;
  for (const NamedFrame& frame : given.frames())
    stored.push_back(
        {position_of(frame.file), position_of(frame.function), frame.line, frame.native});
  return found->second = add(stored.data(), stored.size() * sizeof(StoredFrame), stack);
}

u32 Texts::add(const void* bytes, u32 size, Kind kind) {
  u64 start = *end_, at = start;
  auto put = [&](const void* from, u32 count) {
    for (u32 i = 0; i < count; i++) ring_[at++ % ring_.size()] = static_cast<const char*>(from)[i];
  };
  u32 head = size | kind << 24;
  put(&head, sizeof head);
  put(bytes, size);
  *end_ = at;
  return u32(start);
}

void Texts::forget() {
  names_.clear();
  stacks_.clear();
}

}  // namespace hostcall
