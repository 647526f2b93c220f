// Telling the memory that a framework keeps for its graphs from the rest of its pool.
#pragma once

#include "process/process.h"

namespace hostcall {

// What a pool takes during a capture is the graph's. Its replays rightly use tensors in there that
// the program has long let go of.
inline BlockKind unless_for_graph(BlockKind kind, const Owner& owner) {
  if (owner.kind != OwnerKind::pool) return kind;
  if (kind != BlockKind::plain && kind != BlockKind::virtual_memory) return kind;
  std::lock_guard lock(process().mutex);
  return process().captures.empty() ? kind : BlockKind::graph;
}

}  // namespace hostcall
