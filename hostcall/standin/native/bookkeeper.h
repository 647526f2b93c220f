// The books of all contexts. A block can be freed from any context, or from none.
#pragma once

#include <functional>
#include <list>
#include <memory>
#include <mutex>

#include "books.h"
#include "driver.h"

namespace hostcall {

// What `hostcall run --memory` has asked for. Each level includes those before it.
enum class BooksLevel { none, driver, pools };
BooksLevel books_level();

// A node of a graph that allocates, or with no size one that frees.
struct MemoryNode {
  u64 address, size;

  auto operator<=>(const MemoryNode&) const = default;
};

// A context's books.
struct OpenBooks {
  CUcontext context;
  CUdevice device;
  Books books;
  std::map<MemoryNode, u32> planned = {};  // with the site that has put each in a graph
};

// Any thread may use it. Its mutex is taken last, and nothing waits or calls the driver under it.
class Bookkeeper {
 public:
  void open(CUcontext context, CUdevice device, void* memory);
  void close(CUcontext context);
  void set_flag(BooksMemory::Flags flag);  // in all books, and in those that are yet to open

  // Calls `use` with the books of the device, or else of the current context, which gets a job if
  // it is new. It gets the origin's site there. Returns false if there are none.
  static constexpr CUdevice any_device = -1;
  bool with_site(const Origin& origin, CUdevice device,
                 const std::function<void(OpenBooks&, u32 site)>& use);

  // Calls `use` with each context's books, until it returns true.
  template <class Use>
  bool with_any(Use use) {
    std::lock_guard lock(mutex_);
    return std::ranges::any_of(open_, [&](OpenBooks& each) { return use(each.books); });
  }

  void add(const Origin& origin, BlockKey key, u64 address, u64 size, CUdevice device = any_device);
  void remove(BlockKey key);
  // Notes who holds what, after an allocation has found no room.
  void add_failure(const Origin& origin, u64 size, CUdevice device = any_device);

 private:
  OpenBooks* books_of(CUcontext current, CUdevice device);

  std::mutex mutex_;
  std::list<OpenBooks> open_;
  std::vector<BooksMemory*> failed_;  // closed, and waiting to hear how the process exits
  std::atomic<u64> flags_ = 0;
};

// The calling thread has put it in a graph.
void plan_node(MemoryNode node);

// After a graph with such nodes has been launched.
void book_replay(std::span<const MemoryNode> nodes);

// The owner of a block that the calling thread asks of the driver.
const Owner& owner_of_call(BlockKind kind);

}  // namespace hostcall
