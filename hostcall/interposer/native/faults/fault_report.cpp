#include "faults/fault_report.h"

#include "process/process.h"

namespace hostcall {
namespace {

// The first copy that the stream may have come to. Where its progress is exact, a launch before
// that has kept it from starting.
const Unfinished* suspect_copy(LaunchLog& log, Stream& stream) {
  static const Unfinished under_way{Unfinished::copy};
  bool is_exact = log.memory().flags & LogMemory::caught;
  const Unfinished* found = nullptr;
  for (const Unfinished& piece : stream.backlog.pieces()) {
    bool is_passed = piece.progress && piece.slot != no_slot &&
                     piece.progress <= log.slots()[piece.slot].progress();
    if (is_passed) {
      found = nullptr;
      continue;
    }
    if (!found && (piece.kind == Unfinished::copy || piece.may_be_copy)) found = &piece;
    if (piece.is_launch() && is_exact) return found;
  }
  return found ? found : stream.copying ? &under_way : nullptr;
}

void append(std::string& report, const auto& value) {
  report.append(reinterpret_cast<const char*>(&value), sizeof value);
}

void describe(std::string& report, UnfinishedKernel head, const Kernel& kernel,
              std::span<const char> arguments) {
  head.shared_bytes += kernel.static_shared;
  head.symbol_bytes = kernel.symbol.size();
  head.parameters = kernel.parameters.size();
  head.argument_bytes = arguments.size();
  append(report, head);
  report += kernel.symbol;
  for (Parameter parameter : kernel.parameters) append(report, parameter);
  report.append(arguments.data(), arguments.size());
}

void describe(std::string& report, Backlog& backlog, const Unfinished& piece) {
  if (piece.kind == Unfinished::launch)
    return describe(report, {piece.last_launch(), 0, piece.shared, 0, 0, 0},
                    *static_cast<const Kernel*>(piece.code.get()), backlog.arguments(piece));
  auto& nodes = *static_cast<const GraphKernels*>(piece.code.get());
  for (u64 number = piece.last_launch() - nodes.size(); auto& node : nodes)
    describe(report, {++number, node->defined_at, node->shared, 0, 0, 0}, node->kernel,
             node->arguments);
}

}  // namespace

void note_suspect_copies() {
  std::lock_guard lock(process().mutex);
  for (auto& [_, context] : process().contexts) {
    if (!context.is_watched() || std::exchange(context.has_noted_copies, true)) continue;
    LogMemory& log = context.log->memory();
    for (auto& stream : context.busy_streams)
      if (const Unfinished* copy = suspect_copy(*context.log, *stream)) {
        // With two, neither is named.
        bool is_first = !(log.flags & LogMemory::copy_may_have_failed);
        log.copy_stack = is_first ? copy->stack : 0;
        log.flags |= LogMemory::copy_may_have_failed;
      }
  }
}

// For the companion. `wanted` has the last number of each launch or replay, in order. Returns the
// report's size, and writes it if it fits.
EXPORT size_t hostcall_fault_report(CUcontext handle, u64 id, const u64* wanted, size_t count,
                                    char* out, size_t room) try {
  note_suspect_copies();
  std::string report;
  std::lock_guard lock(process().mutex);
  WatchedContext* context = process().find({handle, id});
  append(report, FaultHead{driver_fault(), context ? context->stack_limit : 0});
  if (context)
    for (auto& stream : context->busy_streams)
      for (const Unfinished& piece : stream->backlog.pieces())
        if (piece.is_launch() && std::binary_search(wanted, wanted + count, piece.last_launch()))
          describe(report, stream->backlog, piece);
  if (report.size() <= room) report.copy(out, room);
  return report.size();
} catch (const std::bad_alloc&) {
  return 0;
}

}  // namespace hostcall
