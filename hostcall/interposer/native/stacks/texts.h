// Names and stacks in shared memory. hostcall/wire/layouts/texts.py reads them.
#pragma once

#include <atomic>
#include <span>
#include <string>
#include <unordered_map>

#include "stacks/sequence_map.h"
#include "stacks/stacks.h"

namespace hostcall {

// A text follows a word with its size in the low bits, and its kind above those.
constexpr u32 text_size_bits = 24;

// A frame in a stack's text.
struct FrameInText {
  u32 file, function, line, native;
};

// Writes each text once, to a ring. For one thread at a time.
class Texts {
 public:
  enum Kind : u32 { name, stack, list };

  Texts(std::span<char> ring, std::atomic<u64>& end) : ring_(ring), end_(&end) {}

  const u32* find(const Stack& stack) { return stacks_.find(stack.key()); }
  u32 position_of(const std::string& text);
  u32 position_of(const Stack& stack) {
    auto found = find(stack);
    return found ? *found : add_stack(stack);
  }
  u32 add(const void* bytes, u32 size, Kind kind);

  // Each is written anew when it is next needed.
  void forget();

  static constexpr u32 longest_name = 4096;
  static constexpr u32 most_for_a_stack = 1 << 18;  // bytes, with the names in it

 private:
  u32 add_stack(const Stack& stack);

  std::span<char> ring_;
  std::atomic<u64>* end_;
  SequenceMap<u32> stacks_;
  std::unordered_map<std::string, u32> names_;
};

}  // namespace hostcall
