// Telling the memory that a framework keeps for its graphs from the rest of its pool.
#pragma once

#include "process/process.h"

namespace hostcall {

// The calling thread has begun a capture. Hold no lock.
void note_capture();

// Adds a block of the driver's. What a pool takes during a capture is the graph's, and has the
// stack that began the capture. Its replays rightly use tensors in there that the program has long
// let go of.
void track_driver_block(const Origin& origin, BlockKey key, u64 address, u64 size, Holder holder);

}  // namespace hostcall
