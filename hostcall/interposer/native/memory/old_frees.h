// Keeping freed blocks that have dropped out of a ring of the latest frees. A graph can go on using
// a block that was freed long ago.
#pragma once

#include <span>

#include "memory/allocation_table_layout.h"
#include "stacks/key_map.h"

namespace hostcall {

// It keeps the last block of each address and size. When it is full, it drops those whose bytes
// have all been used again, and then the oldest. So no address is left with any but its last block.
class OldFrees {
 public:
  explicit OldFrees(OldFreeList& list) : list_(&list) {}

  void keep(std::span<const FreedBlock> blocks);  // oldest first

 private:
  void make_room();

  OldFreeList* list_;
  KeyMap places_;
};

}  // namespace hostcall
