// The calls that the companion has this process make. remote_driver.py is the other side.
#pragma once

#include "hooks/call.h"
#include "process/descriptors.h"

namespace hostcall {

// One with no name says that the answer to a message follows.
struct RemoteCall {
  char name[64];
  u64 context;
  Words words;  // or the sizes of buffers
  u32 sent;     // a bit for each argument that is a buffer whose bytes follow
  u32 results;  // and for each that is a buffer that goes back
};

// False if the socket is of no more use.
bool answer_call(const OwnDescriptor& socket, RemoteCall& call) noexcept;

// Frees an image that the companion has put in this process.
void discard_image(const void* image);

}  // namespace hostcall
