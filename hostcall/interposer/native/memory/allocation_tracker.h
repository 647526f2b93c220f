// The allocation tables of all contexts. A block can be freed from any context, or from none.
#pragma once

#include <functional>
#include <list>
#include <mutex>

#include "memory/allocation_table.h"
#include "process/contexts.h"
#include "process/mutex.h"

namespace hostcall {

// What `hostcall run --memory` has asked for, which is pools if it is not given. Each level
// includes those before it.
enum class TrackingLevel { none, driver, pools };
TrackingLevel tracking_level();

// A node of a graph that allocates, or with no size one that frees.
struct MemoryNode {
  u64 address, size;

  auto operator<=>(const MemoryNode&) const = default;
};

// A context's table.
struct OpenTable {
  ContextKey context;
  CUdevice device;
  AllocationTable table;
  std::map<MemoryNode, u32> planned = {};  // with the site that has put each in a graph
};

// Whose a block is: the context's, unless that is on another device than the one given.
struct Holder {
  static constexpr CUdevice any_device = -1;

  ContextKey context = current_context();
  CUdevice device = any_device;
};

// Any thread may use it. Its mutex is taken last, and nothing waits or calls the driver under it.
class AllocationTracker {
 public:
  void open(ContextKey context, CUdevice device, void* memory);
  void close(ContextKey context);
  void set_flag(TableMemory::Flags flag);  // in all tables, and in those that are yet to open

  // Calls `use` with the holder's table, and the origin's site there. Its context gets a job if it
  // is new. Returns false if there is no such table.
  bool with_site(const Origin& origin, Holder holder,
                 const std::function<void(OpenTable&, u32 site)>& use);

  // Calls `use` with each context's table, until it returns true.
  template <class Use>
  bool with_any(Use use) {
    std::lock_guard lock(mutex_);
    return std::ranges::any_of(open_, use);
  }

  void add(const Origin& origin, BlockKey key, u64 address, u64 size, Holder holder);
  void remove(BlockKey key);
  // These two are for the blocks in pools, which come and go with each of a framework's operations.
  void add_pooled(const Origin& origin, CUdevice device, u64 address, u64 size);
  void remove_pooled(u64 address, const Stack& stack);
  // Notes who holds what, after an allocation has found no room.
  void add_failure(const Origin& origin, u64 size, Holder holder);

 private:
  OpenTable* table_of(Holder holder);
  OpenTable* only_table_of(CUdevice device);
  void add_pooled_slowly(const Origin& origin, CUdevice device, u64 address, u64 size);
  void remove_from_new_stack(BlockKey key, const Stack& stack);

  Mutex mutex_;
  std::list<OpenTable> open_;
  std::vector<TableMemory*> failed_;  // closed, and waiting to hear how the process exits
  std::atomic<u64> flags_ = 0;
};

// The calling thread has put it in a graph.
void plan_node(MemoryNode node, ContextKey context);

// After a graph with such nodes has been launched.
void track_replay(std::span<const MemoryNode> nodes, ContextKey context);

// The owner of a block that the calling thread asks of the driver.
const Owner& owner_of_call(BlockKind kind);

}  // namespace hostcall
