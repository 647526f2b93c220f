// malloc and free, with books. The order of the heap ring is the order in which calls took effect:
// a malloc takes its position after it has its block, and a free before it lets the block go.
#pragma once

#include "failure.h"

namespace hostcall {

HOSTCALL_INLINE void record_block(Context& context, FrameKind kind, u32 site, void* address,
                                  u64 size) {
  Group group = group_by(site);
  meet(group.lanes);  // the leader reserves for lanes whose blocks it has not seen
  Frame frame = open_frame(context.rings[heap_ring], group, kind, site, head_units + group.size(),
                           group.lanes);
  Block block = make_block(reinterpret_cast<u64>(address), size);
  if (frame) frame.put(head_units + group.rank(), block.address_low, block.high, block.size_low);
}

HOSTCALL_INLINE void* allocate(Context& context, u32 site, u64 size, u64 alignment) {
  void* block = native_malloc(size, alignment);
  if (block) {
    fence();  // after the position of the free that gave this block back
    record_block(context, FrameKind::malloc, site, block, size);
  } else if (size) {
    report_failure(context, FailureKind::out_of_memory, site, 0, "no room for %llu bytes", &size);
  }
  return block;
}

HOSTCALL_INLINE void release(Context& context, u32 site, void* block) {
  if (!block) return;
  record_block(context, FrameKind::free, site, block, 0);
  fence();  // before the position of the malloc that gets this block next
  native_free(block);
}

}  // namespace hostcall
