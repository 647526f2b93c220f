// What the interposer knows of a fault, beyond the launch log.
#pragma once

#include <chrono>

#include "faults/fault_report_layout.h"

namespace hostcall {

// These two are in kernel_driver.cpp. The time is when libcuda learned of the fault, or else zero.
DriverFault driver_fault();
std::chrono::steady_clock::time_point fault_noticed_at();

// Whether its streams' progress is where the GPU stopped. Hold the process's mutex.
struct WatchedContext;
bool is_caught(WatchedContext& context);

// Once the driver has reported a fault: flags each log whose progress is exact, and each whose
// context may have been in a copy.
void settle_logs();

}  // namespace hostcall
