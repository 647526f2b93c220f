// What the interposer and the companion send each other. answering.py says what each message means.
#pragma once

#include <hostcall/layout.h>

#include <array>

namespace hostcall {

// The companion starts with these. It has the second only under --exact.
enum class Descriptor { sockets = 3, dumps };

// A byte on the first of those, which comes with no descriptor.
constexpr u8 context_is_coming = 1;

// What a process sends the spare companion, before its environment. One byte comes back if a fork
// of that will serve it, and the connection is then the first of those descriptors.
struct SpareRequest {
  u64 pid, environment_size;
};

// What a message says besides its text. Each kind fills in its own.
struct Details {
  u64 address = 0;  // of an image
  u64 refusal = 0, frees = 0;
  u64 device = 0, intercepting = 0, with_table = 0;
  u64 module = 0, function = 0;
  u64 anchor = 0, layout = 0, version = 0;  // of a unit
  u64 has_gone = 0;
};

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
    shortage,
    exit
  } kind;
  u64 handle, id;  // of a context
  Details details;
  u64 text_size;
};

// Its answer. What it leaves out is zero.
struct Answer {
  u64 image, frees, line_table;
  u64 header, shift, activity, table, log, log_on_device, stamp_kernel, own_stream;
  u64 writes_records;
  u64 goes_on, fault, fault_without_dump;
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
