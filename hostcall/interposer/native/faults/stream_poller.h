// The stream poller: a thread that queries the events of busy streams. So their progress is known,
// and so is a fault, even if the program never waits. It sleeps while no stream is busy.
#pragma once

namespace hostcall {

void start_stream_poller();  // hold the process's mutex
void wake_stream_poller();   // a stream has become busy

}  // namespace hostcall
