// The companion: a Python process, standin/companion.py, that holds the program's jobs. A hook can
// wait for it, as it cannot for a thread that needs the program's GIL. It works on the program's
// contexts by asking the thread that waits, or one of ours, to make its calls.
#pragma once

#include <hostcall/layout.h>

#include <mutex>
#include <optional>
#include <string>

namespace hostcall {

// What the companion is told. companion.py says what the words mean.
struct Message {
  enum Kind : u64 {
    image,
    refused,
    open,
    kernel,
    unit,
    module,
    shared,
    follow,
    close,
    launching,
    name_frames
  } kind;
  u64 context = 0;
  u64 words[3] = {};
  std::string text = {};
};

// Its answer. What it leaves out is zero.
struct Answer {
  u64 words[8];
};

// Our end of it. Any thread may use it.
class Companion {
 public:
  // Returns at once, so that Python starts while the driver does.
  void start();

  // Nothing if the companion has gone. Waits on the device then end by themselves.
  std::optional<Answer> tell(const Message& message);

 private:
  void spawn();
  bool await_answer(Message::Kind kind);
  bool await_word(Message::Kind kind);

  std::mutex mutex_;
  std::once_flag started_;
  int socket_ = -1;
};

// Tells `hostcall run`, as wire/runs.py would. `type` names an event, and `why` needs no escapes.
void report(const char* type, const char* why);

// Frees an image that the companion has put in this process.
void discard_image(const void* image);

}  // namespace hostcall
