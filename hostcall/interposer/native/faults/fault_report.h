// What the interposer knows of a fault, beyond the launch log.
#pragma once

#include "faults/fault_report_layout.h"

namespace hostcall {

DriverFault driver_fault();  // in kernel_driver.cpp

// Once the driver has reported a fault: flags each log whose context may have been in a copy.
void note_suspect_copies();

}  // namespace hostcall
