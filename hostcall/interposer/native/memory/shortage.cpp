// What Python tells after it has ended for lack of the GPU's memory.
// adapters/boot/_hostcall_shortage.py calls these.
#include "memory/pools.h"

namespace hostcall {

// JAX has no hook for its arrays, so those that are alive are added now, oldest first. With no
// address, this is the one that has found no room. Each frame has two names and a line.
EXPORT void hostcall_add_jax_array(int device, u64 address, u64 size, const char* const* names,
                                   const u32* lines, u32 count) {
  guarded([&] {
    if (!pools_are_open()) return;
    Frames frames;
    for (u32 at = 0; at < count; at++)
      frames.push_back({names[2 * at], names[2 * at + 1], lines[at], false});
    track_pooled(owner_named(OwnerKind::user, "JAX"), device, address, size, Stack(frames));
  });
}

// It is a `Surveyed` note, as JSON.
EXPORT void hostcall_note_shortage(const char* survey) {
  guarded([&] {
    std::vector<ContextKey> short_of_room;
    process().tracker.with_any([&](OpenTable& open) {
      if (open.table.memory().failure.time) short_of_room.push_back(open.context);
      return false;
    });
    for (ContextKey context : short_of_room)
      process().companion.tell({Message::shortage, context, {}, survey});
  });
}

}  // namespace hostcall
