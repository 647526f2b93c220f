// The hooks for virtual memory. A block is what cuMemCreate gives, at the address where it was last
// mapped. The driver frees it when its last handle and its last mapping have gone.
#include "hooks/hooked.h"
#include "process/process.h"

namespace hostcall {
namespace {

// It is in the allocation table for as long as it exists.
struct Physical {
  BlockKey key() const { return {BlockKey::physical, u64(this)}; }
  ~Physical() { process().tracker.remove(key()); }
};

// Handles and mappings are taken out before the driver's call, after which
// another thread can be given the same.
struct VirtualMemory {
  std::mutex mutex;
  std::multimap<CUmemGenericAllocationHandle, std::shared_ptr<Physical>> handles;
  std::map<CUdeviceptr, std::shared_ptr<Physical>> mappings;
};
VirtualMemory& virtual_memory() { return per_process<VirtualMemory>(); }

}  // namespace

int hooks::create_physical(Call& call) {
  auto [handle, size, properties, _] = ARGUMENTS(call, cuMemCreate);
  int status = call.pass_on();
  if (tracking_level() == TrackingLevel::none || (status && status != CUDA_ERROR_OUT_OF_MEMORY))
    return status;
  bool on_card = properties->location.type == CU_MEM_LOCATION_TYPE_DEVICE;
  Holder holder{.device = on_card ? properties->location.id : Holder::any_device};
  Stack stack;
  Origin origin{stack, on_card ? BlockKind::virtual_memory : BlockKind::pinned, calling_owner()};
  if (status) return process().tracker.add_failure(origin, size, holder), status;
  auto block = std::make_shared<Physical>();
  process().tracker.add(origin, block->key(), 0, size, holder);
  std::lock_guard lock(virtual_memory().mutex);
  virtual_memory().handles.emplace(*handle, block);
  return status;
}

int hooks::retain_physical(Call& call) {
  auto [handle, address] = ARGUMENTS(call, cuMemRetainAllocationHandle);
  int status = call.pass_on();
  std::lock_guard lock(virtual_memory().mutex);
  auto after = virtual_memory().mappings.upper_bound(CUdeviceptr(address));
  if (!status && after != virtual_memory().mappings.begin() && (--after)->second)
    virtual_memory().handles.emplace(*handle, after->second);
  return status;
}

int hooks::release_physical(Call& call) {
  auto [handle] = ARGUMENTS(call, cuMemRelease);
  std::unique_lock lock(virtual_memory().mutex);
  auto held = virtual_memory().handles.extract(handle);
  lock.unlock();
  int status = call.pass_on();
  lock.lock();
  if (status && !is_fault(status)) virtual_memory().handles.insert(std::move(held));
  return status;
}

int hooks::map_physical(Call& call) {
  auto [address, size, offset, handle, _] = ARGUMENTS(call, cuMemMap);
  int status = call.pass_on();
  if (status) return status;
  std::lock_guard lock(virtual_memory().mutex);
  auto held = virtual_memory().handles.find(handle);
  auto& block = virtual_memory().mappings[address] =
      held == virtual_memory().handles.end() ? nullptr : held->second;  // another process's
  process().tracker.with_any([&, address = address](OpenTable& open) {
    TrackedBlock* found = block ? open.table.find(block->key()) : nullptr;
    return found && (found->address = address);
  });
  return status;
}

int hooks::unmap_physical(Call& call) {
  auto [address, size] = ARGUMENTS(call, cuMemUnmap);
  auto& mappings = virtual_memory().mappings;
  decltype(virtual_memory().mappings) held;
  std::unique_lock lock(virtual_memory().mutex);
  for (auto at = mappings.lower_bound(address); at != mappings.end() && at->first - address < size;)
    held.insert(mappings.extract(at++));
  lock.unlock();
  int status = call.pass_on();
  lock.lock();
  if (status && !is_fault(status)) mappings.merge(held);
  return status;
}

}  // namespace hostcall
