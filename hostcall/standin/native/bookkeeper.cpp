#include "bookkeeper.h"

#include <sys/mman.h>

#include <cstdlib>

#include "process.h"

namespace hostcall {
namespace {

// The daemon judges by it whether the program has got over a failed allocation.
void note_exit(int status, void*) {
  process().bookkeeper.set_flag(status ? BooksMemory::exited_with_failure
                                       : BooksMemory::exited_cleanly);
}

// After the program's call, so that the job takes no memory that the program has counted on.
void begin_job() {
  bool was_inside = std::exchange(inside_hostcall, true);
  {
    std::lock_guard lock(process().mutex);
    process().current_before_launching();
  }
  inside_hostcall = was_inside;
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

void Bookkeeper::open(CUcontext context, CUdevice device, void* memory) {
  [[maybe_unused]] static int once = on_exit(note_exit, nullptr);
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
void Bookkeeper::close(CUcontext context) {
  std::lock_guard lock(mutex_);
  auto found = std::ranges::find(open_, context, &OpenBooks::context);
  if (found == open_.end()) return;
  BooksMemory* memory = &found->books.memory();
  open_.erase(found);
  if (memory->failure.time && !memory->failure.is_made_good) return failed_.push_back(memory);
  memory->flags |= BooksMemory::is_final;
  munmap(memory, sizeof *memory);
}

OpenBooks* Bookkeeper::books_of(CUcontext current, CUdevice device) {
  OpenBooks* of_device = nullptr;
  for (OpenBooks& each : open_) {
    if (each.context == current && (device == any_device || each.device == device)) return &each;
    if (each.device == device && !of_device) of_device = &each;
  }
  return of_device;
}

bool Bookkeeper::with_site(const Origin& origin, CUdevice device,
                           const std::function<void(OpenBooks&, u32)>& use) {
  CUcontext current = nullptr;
  DRIVER(cuCtxGetCurrent)(&current);
  std::unique_lock lock(mutex_);
  OpenBooks* found = books_of(current, device);
  if (!found || !found->books.has_site(origin)) {
    lock.unlock();  // a thread that has the loader's lock may be waiting for it
    if (!found) begin_job();
    origin.stack.frames();
    lock.lock();
    found = books_of(current, device);
  }
  if (found) use(*found, found->books.site_of(origin));
  return found;
}

void Bookkeeper::add(const Origin& origin, BlockKey key, u64 address, u64 size, CUdevice device) {
  auto book = [&](OpenBooks& open, u32 site) { open.books.add(key, address, size, site); };
  if (with_site(origin, device, book) || process().leaving || flags_ & BooksMemory::incomplete)
    return;
  set_flag(BooksMemory::incomplete);
  report("Skipped", "an allocation of a thread whose context has no job");
}

void Bookkeeper::remove(BlockKey key) {
  with_any([&](Books& books) { return books.find(key) && (books.remove(key, Books::no_site), 1); });
}

void Bookkeeper::add_failure(const Origin& origin, u64 size, CUdevice device) {
  size_t free_bytes = 0, total_bytes = 0;
  CUcontext context = nullptr;
  auto find = [&](OpenBooks& open, u32) { context = open.context; };
  if (!with_site(origin, device, find)) return;
  if (CUdevice own; device == any_device || (!DRIVER(cuCtxGetDevice)(&own) && own == device))
    DRIVER(cuMemGetInfo)(&free_bytes, &total_bytes);
  with_site(origin, device, [&](OpenBooks& open, u32 site) {
    open.books.add_failure(site, size, free_bytes, total_bytes);
  });
  process().companion.tell({Message::name_frames, u64(context)});  // the program may abort next
}

}  // namespace hostcall
