#include "heap.h"

#include <sys/mman.h>

#include <algorithm>
#include <cstddef>
#include <system_error>
#include <utility>

namespace hostcall {

constexpr u64 granule = 2 << 20;  // what the driver maps at a time

bool Range::extend(u64 bytes) {
  if (bytes > backed_ && !back_(address_ + backed_, bytes - backed_)) return false;
  backed_ = std::max(backed_, bytes);
  return true;
}

std::shared_ptr<Range> reserve_on_cpu(u64 bytes) {
  int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
  void* memory = mmap(nullptr, bytes + group_bytes, PROT_NONE, flags, -1, 0);
  if (memory == MAP_FAILED) throw std::system_error(errno, std::generic_category(), "mmap");
  u64 start = (reinterpret_cast<u64>(memory) + group_bytes - 1) & -group_bytes;
  return std::make_shared<Range>(start, [](u64 address, u64 size) {
    return !mprotect(reinterpret_cast<void*>(address), size, PROT_READ | PROT_WRITE);
  });
}

u64 HeapMemory::bits_bytes(u32 groups) {
  return (u64(groups) * group_pages * sizeof(PageBits) + granule - 1) & -granule;
}

Heap HeapMemory::lay_out(u64 tables, u64& end) const {
  end = tables + sizeof(Heap);
  auto words = [&](u64 count) {
    return reinterpret_cast<u64*>(std::exchange(end, end + count * 8));
  };
  Heap heap{};
  heap.base = reinterpret_cast<char*>(blocks_->address());
  heap.bits = reinterpret_cast<PageBits*>(bits_->address());
  heap.states = words(u64(groups_) * group_pages);
  heap.free_pages = words(groups_);
  heap.run_tree = words(tree_upper_words + (1 << 18));
  heap.slab_tree_words = tree_upper_words + groups_;
  heap.slab_trees = words(u64(spare_tree + 1) * heap.slab_tree_words);
  heap.groups = groups_;
  return heap;
}

u64 HeapMemory::table_bytes() const {
  u64 end;
  lay_out(0, end);
  return end;
}

std::string HeapMemory::image(u64 tables, u64 limit_bytes, bool guards, bool has_reserve) const {
  u64 end;
  Heap heap = lay_out(tables, end);
  heap.limit_pages = std::min(limit_bytes, groups_ * group_bytes) / page_bytes;
  heap.guards = guards;
  heap.has_reserve = has_reserve;
  return {reinterpret_cast<const char*>(&heap), offsetof(Heap, used_pages)};
}

u32 HeapMemory::grow(u32 least, u32 wanted) {
  for (wanted = std::min(wanted, groups_); wanted >= least && wanted > backed_;) {
    if (bits_->extend(bits_bytes(wanted)) && blocks_->extend(wanted * group_bytes))
      __atomic_store_n(&backed_, wanted, __ATOMIC_RELEASE);
    else if (wanted == least)
      break;
    else
      wanted = least + (wanted - least) / 2;
  }
  return backed_;
}

}  // namespace hostcall
