// The program's output: the echo of each of its jobs. It is made here, so that it needs neither the
// daemon nor the companion, and follows what the program has put in its own buffer, as CUDA's does.
#pragma once

#include <hostcall/layout.h>

#include <cstddef>

namespace hostcall {

// Returns when the output of all kernels that have ended is written.
void show_output();
// For a wait of the program's: it gets the signal of a write that failed, as of a closed pipe.
void raise_signal_of_output();

// These are for the companion, which names a job by the address of its segment.
u64 write_output(const char* text, size_t size);  // of its own, to standard output
u64 start_echo(Header* job, u32 shift, u64 patience, bool to_stderr);
void set_echo_format(Header* job, u32 site, const char* format, size_t size);
void show_echo(Header* job);
u64 read_echo_problems(Header* job, u32* sites_and_bits, size_t most);  // returns the pairs' number
u64 count_unechoed(Header* job);
void stop_echo(Header* job);

}  // namespace hostcall
