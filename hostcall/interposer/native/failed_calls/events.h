// The events of hostcall/facts/driver_calls.py, as JSON.
#pragma once

#include <string>

#include "hooks/call.h"
#include "stacks/stacks.h"

namespace hostcall {

// An event of this process, at this moment. Values are JSON already.
class CallEvent {
 public:
  explicit CallEvent(const char* type);
  CallEvent& add(const char* key, const std::string& value);
  CallEvent& add(const char* key, u64 value) { return add(key, std::to_string(value)); }
  std::string text() const { return text_ + "}"; }

 private:
  std::string text_;
};

// As msgspec reads `bytes`, so that a name need be no valid text.
std::string json_of_bytes(std::string_view bytes);

// The innermost frames that fit.
std::string json_of_stack(const Frames& frames, size_t most_bytes);

// The kernel and the stream of a call, which are null if it is no launch.
struct LaunchTarget {
  void* function = nullptr;
  void* stream = nullptr;
};
LaunchTarget target_of(const Call& call);

// What a launch has asked for, or `null`.
std::string json_of_launch(const Call& call);

// The memory that a copy or memset of one dimension has asked for. Empty for any other call.
std::string json_of_spans(const Call& call);

}  // namespace hostcall
