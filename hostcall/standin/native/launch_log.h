// Writing a context's launch log. hostcall/wire/launch_log.py has the format, and reads it.
#pragma once

#include <array>
#include <string>
#include <unordered_map>
#include <vector>

#include "stacks.h"

namespace hostcall {

// A kernel's name, and where it was last written.
struct Kernel {
  std::string name;
  u32 position = 0;
  u64 generation = 0;
};

// The size of a launch's grid and of its blocks.
struct Shape {
  std::array<u32, 3> grid, block;
};

// For one thread at a time.
class LaunchLog {
 public:
  explicit LaunchLog(void* memory) : memory_(static_cast<Memory*>(memory)) {}

  u64 launches() const { return launches_; }
  u64 records() const;

  // Each kernel of a graph is one launch, with the same time and stack as the others.
  void add_launch(Kernel& kernel, const Shape& shape, u64 stream, u64 time, const Stack& stack);

  // The driver did not take those launches, by their records.
  void set_refused(u64 first, u64 end);

  // The first `launches` are done, as far as they were in that stream.
  void add_wait(u64 stream, u64 launches);
  static constexpr u64 all_streams = ~0ull;

  static u64 now();

 private:
  struct Record;
  struct Memory;

  Record& next_record();
  void publish();
  u32 position_of(const std::string& text);
  u32 position_of(const Stack& stack);
  u32 add_text(const void* bytes, u32 size, u32 kind);

  Memory* memory_;
  u64 launches_ = 0;
  std::vector<u64> waited_;  // the streams that have a wait since the last launch

  // What is written stays good for half a lap of the text. Then it is all written anew as needed.
  u64 generation_ = 1;
  std::unordered_map<std::string, u32> texts_;
  std::unordered_map<u64, u32> stacks_;
};

}  // namespace hostcall
