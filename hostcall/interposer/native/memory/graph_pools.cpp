#include "memory/graph_pools.h"

namespace hostcall {
namespace {

struct LastCapture {
  std::shared_ptr<Stack> stack;
  u32 number = 0;
};

bool is_for_graph(const Origin& origin) {
  if (origin.owner.kind != OwnerKind::pool) return false;
  if (origin.kind != BlockKind::plain && origin.kind != BlockKind::virtual_memory) return false;
  std::lock_guard lock(process().mutex);
  return !process().captures.empty();
}

}  // namespace

void note_capture() {
  if (tracking_level() == TrackingLevel::none) return;
  auto stack = std::make_shared<Stack>();
  stack->frames();  // while the thread is there
  Locked<LastCapture> last;
  *last = {stack, last->number + 1};
}

void track_driver_block(const Origin& origin, BlockKey key, u64 address, u64 size, Holder holder) {
  AllocationTracker& tracker = process().tracker;
  LastCapture capture = is_for_graph(origin) ? *Locked<LastCapture>() : LastCapture{};
  if (!capture.stack) return tracker.add(origin, key, address, size, holder);
  tracker.add({*capture.stack, BlockKind::graph, origin.owner}, key, address, size, holder);
  tracker.with_any([&](OpenTable& open) {
    TrackedBlock* block = open.table.find(key);
    return block && (block->freed_by = made_in_capture + capture.number % made_in_capture);
  });
}

}  // namespace hostcall
