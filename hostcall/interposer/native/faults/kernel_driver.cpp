// Reading along with libcuda as it asks NVIDIA's kernel driver about a fault. It does so before it
// reports the fault, so the streams' events can still be queried while its call is held here.
//
// This is no public interface. The layouts are those of the open kernel modules, in nvos.h and
// ctrl83dedebug.h. A call of another size is passed over, and our own call changes no state.
#include <dlfcn.h>
#include <sys/ioctl.h>

#include <cerrno>

#include "faults/fault_report.h"
#include "faults/stream_poller.h"
#include "process/process.h"

namespace hostcall {
namespace {

struct Control {
  u32 client, object, command, flags;
  void* parameters;
  u32 size, status;
};
constexpr u32 control_request = _IOWR('F', 0x2a, Control);

struct ErrorStates {
  static constexpr u32 command = 0x83de030c;

  u32 channel, count;
  struct Multiprocessor {
    u32 global_error, warp_error, low_instruction, global_mask, warp_mask;
    u64 address, instruction;
    u32 cluster_error, cluster_mask;
  } states[100];
  u32 unused;
  bool has_page_fault;
  u32 page_fault, first;
};

struct PageFaults {
  static constexpr u32 command = 0x83de0328;

  struct {
    u64 page;
    u32 type, access;
  } faults[4];
  u32 count;
};

int next_ioctl(int descriptor, unsigned long request, void* argument) {
  static constinit std::atomic<void*> next = nullptr;
  if (!next) next = find_symbol(RTLD_NEXT, "ioctl");
  return reinterpret_cast<decltype(&ioctl)>(next.load())(descriptor, request, argument);
}

// A GPU with many multiprocessors takes several calls. Returns whether this one shows a fault.
bool read_along(int descriptor, const Control& control) {
  auto& read = *static_cast<const ErrorStates*>(control.parameters);
  PageFaults pages{};
  Control ask{control.client, control.object, PageFaults::command, 0, &pages, sizeof pages, 0};
  bool has_page = !next_ioctl(descriptor, control_request, &ask) && !ask.status && pages.count;

  Locked<DriverFault> fault;
  if (has_page && !std::exchange(fault->has_page, true)) {
    fault->page = pages.faults[0].page;
    fault->access = pages.faults[0].access;
  }
  bool has_fault = has_page || read.has_page_fault;
  for (auto& state : std::span(read.states).first(std::min<size_t>(read.count, 100))) {
    has_fault |= state.global_error || state.warp_error;
    if (fault->warp_error || !(fault->warp_error = state.warp_error & 0xffff)) continue;
    fault->instruction = state.instruction;
    fault->address = state.address;
  }
  fault->is_read |= has_fault;
  return has_fault;
}

}  // namespace

DriverFault driver_fault() { return *Locked<DriverFault>(); }

// The call may come from inside one of our hooks, which hold no mutex in the driver but a stream's.
EXPORT int hostcall_ioctl(int descriptor, unsigned long request, void* argument) noexcept
    asm("ioctl");
int hostcall_ioctl(int descriptor, unsigned long request, void* argument) noexcept {
  int result = next_ioctl(descriptor, request, argument);
  auto* control = static_cast<const Control*>(argument);
  if (result || u32(request) != control_request || !control ||
      control->command != ErrorStates::command || control->status ||
      control->size != sizeof(ErrorStates) || !intercepting())
    return result;
  int error = errno;
  try {
    if (read_along(descriptor, *control)) catch_fault();
  } catch (const std::bad_alloc&) {  // the fault then goes without its address
  }
  errno = error;
  return result;
}

}  // namespace hostcall
