// Checking the guards of the blocks that are still live, from the host.
#include <hostcall/heap/guards.h>

#include <bit>
#include <cstring>
#include <map>
#include <utility>

#include "heap.h"

namespace hostcall {
namespace {

// A piece of the device's memory, which is read anew when a word is not in it.
class Window {
 public:
  explicit Window(const ReadDevice& read) : read_(read) {}

  void load(u64 address, u64 size) { start_ = address, bytes_ = read_(address, size); }

  u64 word_at(u64 address) {
    if (address < start_ || address + 8 > start_ + bytes_.size()) load(address & -16, 16);
    u64 word;
    std::memcpy(&word, bytes_.data() + (address - start_), sizeof word);
    return word;
  }

 private:
  const ReadDevice& read_;
  u64 start_ = 0;
  std::string bytes_;
};

}  // namespace

std::vector<Overrun> HeapMemory::overruns(u64 tables, const ReadDevice& read) const {
  u64 end;
  Heap heap = lay_out(tables, end);
  std::map<std::optional<u32>, Overrun> by_site;
  Window states(read), bits(read), blocks(read);
  for (u32 page = 0; page < backed_bytes() / page_bytes; page++) {
    if (page % group_pages == 0) {
      states.load(u64(heap.states + page), group_pages * sizeof(u64));
      bits.load(u64(heap.bits + page), group_pages * sizeof(PageBits));
    }
    PageState state{states.word_at(u64(heap.states + page))};
    if (!(state.word & PageState::active)) continue;
    u64 start = u64(heap.base) + page * page_bytes;
    bool is_read = !state.is_slab();
    for (u32 word = 0; word < page_bytes / 16 / 64; word++)
      for (u64 live = bits.word_at(u64(heap.bits[page].live + word)); live; live &= live - 1) {
        u32 within = (word * 64 + std::countr_zero(live)) * 16;
        if (!has_guards(state, within)) continue;
        if (!std::exchange(is_read, true)) blocks.load(start, page_bytes);
        u64 address = start + within;
        Damage damage =
            find_damage(address, [&](long long at) { return blocks.word_at(address + at); });
        if (damage.kind == Damage::none) continue;
        auto site =
            damage.kind == Damage::in_guard ? std::optional(damage.label.site()) : std::nullopt;
        Overrun first{site, 0, address, damage.label.size, damage.offset};
        by_site.try_emplace(site, first).first->second.blocks++;
      }
  }
  std::vector<Overrun> found;
  for (auto& [_, overrun] : by_site) found.push_back(overrun);
  return found;
}

}  // namespace hostcall
