// The job's side of a heap: the memory behind it, and the layout of its tables.
#pragma once

#include <hostcall/heap/layout.h>

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

namespace hostcall {

// Reserved addresses, backed from their start. They last as long as the device's context, since
// blocks outlive jobs.
class Range {
 public:
  using Back = std::function<bool(u64 address, u64 bytes)>;  // false if there is no memory

  Range(u64 address, Back back) : address_(address), back_(std::move(back)) {}
  u64 address() const { return address_; }
  u64 backed_bytes() const { return backed_; }

  // False if there is not that much memory.
  bool extend(u64 bytes);

 private:
  const u64 address_;
  const Back back_;
  u64 backed_ = 0;
};

std::shared_ptr<Range> reserve_on_cpu(u64 bytes);

// Takes over a range from cuMemAddressReserve. `properties` is a CUmemAllocationProp, and `access`
// is `accessors` of CUmemAccessDesc.
std::shared_ptr<Range> adopt_from_cuda(u64 context, u64 start, std::string properties,
                                       std::string access, size_t accessors);

// Live blocks of one site whose guards are damaged, and the first of them.
struct Overrun {
  std::optional<u32> site;  // lost with the label
  u64 blocks, address, size;
  long long offset;
};
using ReadDevice = std::function<std::string(u64 address, u64 size)>;

// A heap's two ranges: that of its blocks, and that of the bits which describe them.
class HeapMemory {
 public:
  HeapMemory(std::shared_ptr<Range> blocks, std::shared_ptr<Range> bits, u32 groups)
      : blocks_(std::move(blocks)), bits_(std::move(bits)), groups_(groups) {}

  static u64 bits_bytes(u32 groups);

  // The device needs this many zero bytes, and then `image` written at their start.
  u64 table_bytes() const;
  std::string image(u64 tables, u64 limit_bytes, bool guards, bool has_reserve) const;

  // For an idle device. It is in guard_sweep.cpp.
  std::vector<Overrun> overruns(u64 tables, const ReadDevice& read) const;

  // Backs `wanted` groups, or failing that fewer, down to `least`. Returns how many are backed.
  u32 grow(u32 least, u32 wanted);
  u64 backed_bytes() const { return __atomic_load_n(&backed_, __ATOMIC_ACQUIRE) * group_bytes; }

 private:
  Heap lay_out(u64 tables, u64& end) const;

  std::shared_ptr<Range> blocks_, bits_;
  u32 groups_, backed_ = 0;
};

}  // namespace hostcall
