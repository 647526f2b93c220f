// The calls that the companion has this process make. remote_driver.py is the other side.
#pragma once

#include "companion/message_layout.h"
#include "process/descriptors.h"

namespace hostcall {

// False if the socket is of no more use.
bool answer_call(const OwnDescriptor& socket, RemoteCall& call) noexcept;

// Frees an image that the companion has put in this process.
void discard_image(const void* image);

}  // namespace hostcall
