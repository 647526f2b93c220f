// What the interposer and the companion send each other. answering.py says what the words mean.
#pragma once

#include <hostcall/layout.h>

#include <array>

namespace hostcall {

// The companion starts with these. It has the second only under --exact.
enum class Descriptor { sockets = 3, dumps };

// What the companion is told. Its text follows.
struct MessageHead {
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
    name_frames,
    call_event,
    exit
  } kind;
  u64 handle, id;  // of a context
  u64 words[3];
  u64 text_size;
};

// Its answer. What it leaves out is zero.
struct Answer {
  u64 words[8];
};

// A call that it has this process make. One with no name says that the answer follows.
struct RemoteCall {
  char name[64];
  u64 context;
  std::array<u64, 12> words;  // or the sizes of buffers
  u32 sent;                   // a bit for each argument that is a buffer whose bytes follow
  u32 results;                // and for each that is a buffer that goes back
};

// What `hostcall_dump_state` gives it.
enum class DumpState : u64 { on, not_asked, users_own, refused, no_place, sandboxed };

}  // namespace hostcall
