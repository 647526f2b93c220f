#include "stacks/texts.h"

#include <algorithm>

namespace hostcall {

[[gnu::cold, gnu::noinline]] u32 Texts::position_of(const std::string& text) {
  auto [found, added] = names_.try_emplace(text);
  if (added) found->second = add(text.data(), std::min<size_t>(text.size(), longest_name), name);
  return found->second;
}

[[gnu::cold, gnu::noinline]] u32 Texts::add_stack(const Stack& given) {
  std::vector<FrameInText> stored;
  auto store = [&](const NamedFrame& frame) {
    stored.push_back(
        {position_of(frame.file), position_of(frame.function), frame.line, frame.native});
  };
  for (u64 start = *end_; const NamedFrame& frame : given.frames()) {
    if (*end_ - start > most_for_a_stack / 2) {
      store(frames_past_limit());
      break;
    }
    store(frame);
  }
  return stacks_.set(given.key(), add(stored.data(), stored.size() * sizeof(FrameInText), stack));
}

u32 Texts::add(const void* bytes, u32 size, Kind kind) {
  u64 start = *end_, at = start;
  auto put = [&](const void* from, u32 count) {
    for (auto* next = static_cast<const char*>(from); count;) {
      size_t place = at % ring_.size(), part = std::min<size_t>(count, ring_.size() - place);
      std::copy_n(next, part, &ring_[place]);
      next += part, at += part, count -= part;
    }
  };
  u32 head = size | kind << text_size_bits;
  put(&head, sizeof head);
  put(bytes, size);
  *end_ = at;
  return u32(start);
}

[[gnu::cold, gnu::noinline]] void Texts::forget() {
  names_.clear();
  stacks_ = {};
}

}  // namespace hostcall
