// hc::, for any kernel. It needs C++17, and does nothing while hostcall is not there.
// printf, assert and malloc need no header.
// docs/reference/device.md and docs/reference/host-functions.md describe it.
#pragma once

#include "hostcall/hc/call.h"
#include "hostcall/hc/check.h"
#include "hostcall/hc/output.h"
