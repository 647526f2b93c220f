// A replay's record has names that can still be read, wherever its list was written in the text.
#include <cassert>

#include "launches/launch_log.cpp"
#include "stacks/texts.cpp"

namespace hostcall {

u64 present_key = 1;
u64 python_key() { return present_key; }
void Stack::look_further() {}
const Frames& Stack::frames() const {
  static const Frames frames(50, {"train.py", "step", 1, false});
  return frames;
}

// The list is first written so many bytes before the log begins to write its texts anew.
void check_list(u64 bytes_before) {
  auto memory = std::make_unique<LogMemory>();
  LaunchLog log(memory.get());
  Kernel early, with_long_name, last;
  early.name = "early", with_long_name.name = std::string(2000, 'x'), last.name = "last";
  Grid grids[] = {{&early, {}}, {&with_long_name, {}}, {&last, {}}};
  auto from_new_stack = [&] {
    present_key++;
    return LaunchLog::Entry{0, no_slot, 0, log.write(Stack()).position};
  };

  while (memory->text_end < log_text_bytes / 2 - bytes_before)
    log.add_launch(from_new_stack(), early, {});
  for (Written list; memory->text_end < 2 * log_text_bytes;) {
    log.add_replay(from_new_stack(), grids, list);
    GridInText first;
    for (size_t i = 0; i < sizeof first; i++)
      reinterpret_cast<char*>(&first)[i] = memory->text[(list.position + 4 + i) % log_text_bytes];
    assert(memory->text_end - first.name < log_text_bytes - Texts::most_for_a_stack);
  }
}

}  // namespace hostcall

int main() {
  for (int bytes = 0; bytes < 5000; bytes += 500) hostcall::check_list(bytes);
}
