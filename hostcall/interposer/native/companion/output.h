// The program's output: the echo of each of its jobs. It is made here, so that it needs neither the
// daemon nor the companion, and follows what the program has put in its own buffer, as CUDA's does.
#pragma once

namespace hostcall {

// Returns when the output of all kernels that have ended is written.
void show_output();
// For a wait of the program's: it gets the signal of a write that failed, as of a closed pipe.
void raise_signal_of_output();
// For the thread that follows the streams. With none busy, the echoes have little to poll for.
void tell_echoes_of_work(bool is_any_stream_busy);

}  // namespace hostcall
