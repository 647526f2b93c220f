#include "memory/allocation_tracker.h"

#include <sys/mman.h>

#include <cstdlib>

#include "process/process.h"

namespace hostcall {
namespace {

// After the program's call, so that the job takes no memory that the program has counted on.
void begin_job(ContextKey context) {
  Lock lock(process().mutex);
  process().opened(lock, context);
}

}  // namespace

BooksLevel books_level() {
  static const BooksLevel level = [] {
    const char* given = std::getenv("HOSTCALL_MEMORY");
    std::string_view asked = given ? given : "";
    if (!intercepting() || asked == "heap") return BooksLevel::none;
    return asked == "pool" || asked == "all" ? BooksLevel::pools : BooksLevel::driver;
  }();
  return level;
}

void Bookkeeper::open(ContextKey context, CUdevice device, void* memory) {
  std::lock_guard lock(mutex_);
  Books& books = open_.emplace_back(OpenBooks{context, device, Books(memory)}).books;
  books.memory().flags = flags_ | (books_level() == BooksLevel::pools) * BooksMemory::has_pools;
}

void Bookkeeper::set_flag(BooksMemory::Flags flag) {
  std::lock_guard lock(mutex_);
  flags_ |= flag;
  for (OpenBooks& each : open_) each.books.memory().flags |= flag;
  for (BooksMemory* memory : failed_) memory->flags |= flag;
}

// What the context still had stays in them as it is.
void Bookkeeper::close(ContextKey context) {
  std::lock_guard lock(mutex_);
  auto found =
      std::ranges::find(open_, context.id, [](OpenBooks& each) { return each.context.id; });
  if (found == open_.end()) return;
  BooksMemory* memory = &found->books.memory();
  open_.erase(found);
  if (memory->failure.time && !memory->failure.is_made_good) return failed_.push_back(memory);
  memory->flags |= BooksMemory::is_final;
  munmap(memory, sizeof *memory);
}

OpenBooks* Bookkeeper::books_of(Holder holder) {
  OpenBooks* of_device = nullptr;
  for (OpenBooks& each : open_) {
    bool is_there = holder.device == Holder::any_device || each.device == holder.device;
    if (holder.context && each.context.id == holder.context.id && is_there) return &each;
    if (each.device == holder.device && !of_device) of_device = &each;
  }
  return of_device;
}

bool Bookkeeper::with_site(const Origin& origin, Holder holder,
                           const std::function<void(OpenBooks&, u32)>& use) {
  std::unique_lock lock(mutex_);
  OpenBooks* found = books_of(holder);
  if (!found || !found->books.has_site(origin)) {
    lock.unlock();  // a thread that has the loader's lock may be waiting for it
    if (!found) begin_job(holder.context);
    origin.stack.frames();
    lock.lock();
    found = books_of(holder);
  }
  if (found) use(*found, found->books.site_of(origin));
  return found;
}

void Bookkeeper::add(const Origin& origin, BlockKey key, u64 address, u64 size, Holder holder) {
  auto book = [&](OpenBooks& open, u32 site) { open.books.add(key, address, size, site); };
  if (with_site(origin, holder, book) || process().leaving || flags_ & BooksMemory::incomplete)
    return;
  set_flag(BooksMemory::incomplete);
  report("Skipped", "an allocation of a thread whose context has no job");
}

void Bookkeeper::remove(BlockKey key) {
  with_any([&](OpenBooks& open) {
    return open.books.find(key) && (open.books.remove(key, Books::no_site), true);
  });
}

void Bookkeeper::add_failure(const Origin& origin, u64 size, Holder holder) {
  size_t free_bytes = 0, total_bytes = 0;
  ContextKey context;
  if (!with_site(origin, holder, [&](OpenBooks& open, u32) { context = open.context; })) return;
  {
    InContext in(context.handle);
    DRIVER(cuMemGetInfo)(&free_bytes, &total_bytes);
  }
  with_site(origin, holder, [&](OpenBooks& open, u32 site) {
    open.books.add_failure(site, size, free_bytes, total_bytes);
  });
  process().companion.tell({Message::name_frames, context});  // the program may abort next
}

}  // namespace hostcall
