// Reading along with libcuda as it asks NVIDIA's kernel driver about a fault. It holds a lock then
// that every query of an event needs, so its call is held up only to export memory.
//
// This is no public interface. The layouts are those of the open kernel modules, in nvos.h and
// ctrl83dedebug.h. A call of another size is passed over, and our own call changes no state.
#include <dlfcn.h>
#include <sys/ioctl.h>

#include <cerrno>

#include "faults/fault_report.h"
#include "faults/frozen_memory.h"
#include "process/process.h"

namespace hostcall {
namespace {

struct Control {
  u32 client, object, command, flags;
  void* parameters;
  u32 size, status;
};
constexpr u32 control_request = _IOWR('F', 0x2a, Control);

// libcuda asks this first, as soon as it has learned of a fault.
constexpr u32 memory_errors_command = 0x2080012f;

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

using Clock = std::chrono::steady_clock;
constinit std::atomic<Clock::time_point> noticed_at = {};
constinit std::atomic<bool> reads_unwatched = false;

// When this thread began the calls that it makes in a row for a fault.
Clock::time_point start_of_row(u32 command, Clock::time_point began) {
  constexpr std::chrono::milliseconds longest_pause{50};
  static constinit thread_local Clock::time_point first = {}, last_end = {};
  if (command == memory_errors_command || began - last_end > longest_pause) first = began;
  last_end = Clock::now();
  return first;
}

// A GPU with many multiprocessors takes several calls. Returns whether this one shows a fault.
bool read_along(int descriptor, const Control& control) {
  auto& read = *static_cast<const ErrorStates*>(control.parameters);
  PageFaults pages{};
  Control ask{control.client, control.object, PageFaults::command, 0, &pages, sizeof pages, 0};
  // It goes to the GPU's firmware, so it is asked only if it has an answer, and only once.
  bool has_page = read.has_page_fault && !driver_fault().has_page &&
                  !next_ioctl(descriptor, control_request, &ask) && !ask.status && pages.count;

  Locked<DriverFault> fault;
  if (has_page && !std::exchange(fault->has_page, true)) {
    fault->page = pages.faults[0].page;
    fault->access = pages.faults[0].access;
  }
  bool has_fault = read.has_page_fault;
  for (auto& state : std::span(read.states).first(std::min<size_t>(read.count, 100))) {
    has_fault |= state.global_error || state.warp_error;
    if (fault->warp_error || !(fault->warp_error = state.warp_error & 0xffff)) continue;
    fault->address_error = state.warp_error >> 24 & 0xf;
    fault->instruction = state.instruction;
    fault->address = state.address;
  }
  fault->is_read |= has_fault;
  fault->is_page_fault |= read.has_page_fault;
  return has_fault;
}

}  // namespace

DriverFault driver_fault() { return *Locked<DriverFault>(); }

Clock::time_point fault_noticed_at() { return noticed_at; }

// These two are for the process that runs launches again, which is not watched otherwise.
EXPORT void hostcall_read_faults() { reads_unwatched = true; }
EXPORT void hostcall_driver_fault(DriverFault* fault) { *fault = driver_fault(); }

EXPORT int hostcall_ioctl(int descriptor, unsigned long request, void* argument) noexcept
    asm("ioctl");
int hostcall_ioctl(int descriptor, unsigned long request, void* argument) noexcept {
  if (u32(request) != control_request || !argument)
    return next_ioctl(descriptor, request, argument);
  auto began = Clock::now();
  int result = next_ioctl(descriptor, request, argument);
  auto& control = *static_cast<const Control*>(argument);
  if (result ||
      (control.command != ErrorStates::command && control.command != memory_errors_command))
    return result;
  began = start_of_row(control.command, began);
  if (control.command != ErrorStates::command || control.status ||
      control.size != sizeof(ErrorStates) || !(intercepting() || reads_unwatched))
    return result;
  int error = errno;
  try {
    Clock::time_point none;
    if (read_along(descriptor, control) && noticed_at.compare_exchange_strong(none, began) &&
        intercepting())
      export_suspects_memory_from_within_driver();
  } catch (const std::bad_alloc&) {  // the fault then goes without its address
  }
  errno = error;
  return result;
}

}  // namespace hostcall
