#include "launches/launch_log.h"

#include "process/prefetch.h"

namespace hostcall {
namespace {

constexpr u64 looked_at_together = 64;  // records that the ring will soon lose
static_assert(kept_ahead % looked_at_together == 0 && log_records % looked_at_together == 0);

}  // namespace

[[gnu::noinline]] Written LaunchLog::write(const Stack& stack) {
  renew_texts();
  return {texts_.position_of(stack), generation_};
}

u64 LaunchLog::add_launch(const Entry& entry, Kernel& kernel, const Shape& shape) {
  return add(entry, LogRecord::launched, position_of(kernel), 1, shape);
}

[[gnu::noinline]] u64 LaunchLog::add_replay(const Entry& entry, std::span<const Grid> grids,
                                            Written& list) {
  if (!is_good(list)) {
    std::vector<GridInText> stored;
    for (const Grid& grid : grids.first(std::min(grids.size(), most_listed)))
      stored.push_back({position_of(*grid.kernel), grid.shape});
    list = {texts_.add(stored.data(), stored.size() * sizeof(GridInText), Texts::list),
            generation_};
  }
  return add(entry, LogRecord::replayed, list.position, grids.size(), {});
}

u64 LaunchLog::add(const Entry& entry, LogRecord::Kind kind, u32 kernel, u32 kernels,
                   const Shape& shape) {
  auto& [stream, slot, flags, stack] = entry;
  u64 time = time_of_work(), index = memory_->records.load(std::memory_order_relaxed);
  if (slot == no_slot) add_with_no_slot(stream, launches_ + kernels);
  if (index % looked_at_together == 0) [[unlikely]]
    keep_unfinished({&memory_->ring[(index + kept_ahead) % log_records], looked_at_together});
  memory_->ring[index % log_records] = {launches_ + 1, time,   stream, kind,    flags,
                                        slot,          kernel, stack,  kernels, shape};
  memory_->records.store(index + 1, std::memory_order_release);
  launches_ += kernels;
  if (slot != no_slot) memory_->slots[slot].last = launches_;
  prefetch_to_write(&memory_->ring[(index + 1) % log_records]);  // the ring is larger than a cache
  return index;
}

[[gnu::cold, gnu::noinline]] void LaunchLog::add_with_no_slot(u64 stream, u64 last) {
  with_no_slot_[stream] = last;
  memory_->busy_with_no_slot = with_no_slot_.size() + 1;
}

[[gnu::noinline]] bool LaunchLog::are_all_busy() {
  return std::ranges::all_of(slots(), &StreamSlot::is_busy);
}

LogRecord* LaunchLog::record(u64 index) {
  return memory_->records - index <= log_records ? &memory_->ring[index % log_records] : nullptr;
}

void LaunchLog::add_wait(u64 stream, u64 launches) {
  if (!with_no_slot_.empty()) {
    if (stream == all_streams)
      std::erase_if(with_no_slot_, [&](auto& each) { return each.second <= launches; });
    else if (auto its = with_no_slot_.find(stream);
             its != with_no_slot_.end() && its->second <= launches)
      with_no_slot_.erase(its);
    memory_->busy_with_no_slot = with_no_slot_.size() + 1;
  }
  for (u16 index = 0; StreamSlot& slot : slots()) {
    if (stream == all_streams || slot.stream == stream)
      advance(stream, index, StreamSlot::passed(std::min(launches, slot.last)));
    index++;
  }
}

// If another stream has the slot by now, its launches have higher numbers.
void LaunchLog::advance(u64 stream, u16 index, u64 progress) {
  if (index == no_slot) return add_wait(stream, (progress - 1) / 2);
  StreamSlot& slot = memory_->slots[index];
  if (progress <= slot.waited) return;
  slot.moved_at = unix_now();
  slot.waited = progress;
}

[[gnu::cold, gnu::noinline]] u16 LaunchLog::take_slot(u64 stream) {
  auto used = slots();
  size_t index = slots_used_;
  if (index < most_slots)
    slots_used_++;
  else
    index = std::ranges::find_if_not(used, &StreamSlot::is_busy) - used.begin();
  if (index == most_slots) return no_slot;
  memory_->slots[index].stream = stream;
  return index;
}

void LaunchLog::retire_slot(u64 stream) {
  if (with_no_slot_.erase(stream)) with_no_slot_[all_streams] = launches_;
  for (StreamSlot& slot : slots())
    if (slot.stream == stream) slot.stream = all_streams;
}

[[gnu::noinline]] size_t LaunchLog::add_stamp(u64 number, u64 stream, u64 graph, Kernel& kernel,
                                              u32 flags) {
  Stamp& stamp = memory_->stamps[memory_->stamp_count % log_stamps];
  stamp = {0, 0, 0, number, stream, graph, position_of(kernel), flags};
  memory_->stamp_count++;
  return reinterpret_cast<char*>(&stamp) - reinterpret_cast<char*>(memory_);
}

void LaunchLog::void_stamp(size_t offset) {
  reinterpret_cast<Stamp*>(reinterpret_cast<char*>(memory_) + offset)->flags |= Stamp::is_void;
}

// Other streams can take the ring round while one stands still.
[[gnu::noinline]] void LaunchLog::keep_unfinished(std::span<const LogRecord> records) {
  for (const LogRecord& record : records)
    if (record.number && record.slot != no_slot) keep_if_unfinished(record);
}

void LaunchLog::keep_if_unfinished(const LogRecord& record) {
  StreamSlot& slot = memory_->slots[record.slot];
  u64 done = slot.done();
  if (record.last() <= done) return;
  auto is_done = [&](const LogRecord& kept) { return kept.last() <= done; };
  slot.kept_count = std::remove_if(slot.kept, slot.kept + slot.kept_count, is_done) - slot.kept;
  if (slot.lost <= done && slot.kept_count < most_kept)
    slot.kept[slot.kept_count++] = record;
  else
    slot.lost = record.last();
}

u32 LaunchLog::position_of(Kernel& kernel) {
  // A generation that began here would make a list seem newer than the names before this one.
  if (kernel.written.generation != generation_)
    kernel.written = {texts_.position_of(kernel.name), generation_};
  return kernel.written.position;
}

}  // namespace hostcall
