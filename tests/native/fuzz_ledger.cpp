// The ledger against a model, through checkpoints; and checkpoints that are damaged.
#include <fcntl.h>

#include "ledger.h"
#include "support.h"

using namespace hostcall;

namespace {

constexpr u32 sites = 6;
constexpr size_t limit = 1 << 20;
const std::vector<u32> kernel_of_site = {0, 1, 1, 2, 2, 2};

struct Model {
  struct Live {
    u64 size;
    u32 site, launch, lane;
  };
  std::map<u64, Live> blocks;
  KernelAccount kernels[3];
  bool exact = true;

  void free(u64 address) {
    auto found = blocks.find(address);
    if (found == blocks.end()) return;
    Account& account = kernels[kernel_of_site[found->second.site]];
    account.frees++, account.live_bytes -= found->second.size;
    blocks.erase(found);
  }

  void allocate(u64 address, Live block) {
    exact &= !blocks.contains(address);
    free(address);
    blocks[address] = block;
    KernelAccount& account = kernels[kernel_of_site[block.site]];
    account.mallocs++, account.live_bytes += block.size;
    account.count_size(block.size);
  }
};

void apply_any_frame(Random& random, u64 addresses, Ledger& ledger, Model& model) {
  bool frees = random.one_in(3), uniform = random.one_in(2), rising = random.one_in(2);
  FrameHead head{};
  head.lanes = random.lanes(), head.launch = random.below(1 << 16), head.warp = 31 << 10;
  u32 site = random.below(sites);
  head.label = frame_label(0, frees ? FrameKind::free : FrameKind::malloc, site);
  Words rows;
  u64 size = random.below(1 << random.below(19)), offset = random.below(addresses) * 16;
  for (u32 lanes = head.lanes; lanes; lanes &= lanes - 1) {
    // Regions have different steps, as slabs do, and now and then a block is out of step.
    offset = rising ? offset + random.below(20) * 16 : random.below(addresses) * 16;
    u64 step = 16 + offset / 65536 % 7 * 48;
    u64 address = (0xffull << 48) + offset - (random.one_in(300) ? 0 : offset % 65536 % step);
    if (!uniform) size = rising ? size + 1 : random.edgy() % (1ull << 40);
    Block block = make_block(address, frees ? 0 : size);
    rows.insert(rows.end(), {block.address_low, block.high, block.size_low});
    if (frees)
      model.free(address);
    else
      model.allocate(address, {size, site, head.launch, u32(std::countr_zero(lanes))});
  }
  StoredFrame frame{head, 0, {rows}};
  ledger.apply(frame, kernel_of_site);
}

void compare(const Ledger& ledger, const Model& model) {
  CHECK(ledger.live_blocks() == model.blocks.size() && ledger.exact() == model.exact);
  u64 live_bytes = 0;
  for (u32 i = 0; i < 3; i++) {
    KernelAccount found = i < ledger.kernels().size() ? ledger.kernels()[i] : KernelAccount();
    const KernelAccount& wanted = model.kernels[i];
    CHECK(found.sizes == wanted.sizes);
    CHECK(found.mallocs == wanted.mallocs && found.frees == wanted.frees);
    CHECK(found.live_bytes == wanted.live_bytes && found.peak_bytes >= wanted.live_bytes);
    live_bytes += wanted.live_bytes;
  }
  for (const LaunchAccount& launch : ledger.launches()) live_bytes -= launch.live_bytes;
  CHECK(live_bytes == 0);

  Leak leaks[sites];
  for (auto& [address, block] : model.blocks) {
    Leak& leak = leaks[block.site];
    leak.blocks++, leak.bytes += block.size;
    leak.smallest = std::min(leak.smallest, block.size);
    leak.largest = std::max(leak.largest, block.size);
  }
  u64 leaked = 0;
  for (const Leak& found : ledger.leaks(0, 0)) {
    const Leak& wanted = leaks[found.site];
    CHECK(found.blocks == wanted.blocks && found.bytes == wanted.bytes);
    CHECK(found.smallest == wanted.smallest && found.largest == wanted.largest);
    leaked += found.blocks;
  }
  CHECK(leaked == model.blocks.size());

  // These blocks overlap, but only one holds the lowest address.
  if (model.blocks.empty()) return;
  auto& [address, block] = *model.blocks.begin();
  FoundBlock found = ledger.block_holding(address).value();
  CHECK(found.size == block.size && found.caller.site == block.site);
  CHECK(found.caller.launch == block.launch && found.caller.thread[0] == block.lane);
  CHECK(!ledger.block_holding(address - 1));
}

// What the model does not keep.
std::vector<u64> history(const Ledger& ledger) {
  std::vector<u64> words;
  for (const KernelAccount& kernel : ledger.kernels()) {
    words.push_back(kernel.peak_bytes);
    words.insert(words.end(), kernel.sizes.begin(), kernel.sizes.end());
  }
  for (const LaunchAccount& a : ledger.launches())
    words.insert(words.end(), {a.kernel, a.launch, a.order, a.recent, a.mallocs, a.peak_bytes});
  for (const Leak& leak : ledger.leaks(0, 0))
    words.insert(words.end(),
                 {leak.launches, leak.site_launches, leak.last_rise, leak.accumulates});
  return words;
}

void check_that_damage_is_refused(Random& random) {
  int file = open("checkpoint", O_RDWR);
  u64 at = random.below(lseek(file, 0, SEEK_END));
  u8 byte;
  CHECK(pread(file, &byte, 1, at) == 1);
  byte ^= 1 << random.below(8);
  CHECK(random.one_in(3) ? !ftruncate(file, at) : pwrite(file, &byte, 1, at) == 1);
  close(file);
  try {
    Ledger(limit).load("checkpoint");
    CHECK(!"a damaged checkpoint is refused");
  } catch (const std::system_error& error) {
    CHECK(error.code().value() == EBADMSG);
  }
}

void run(Random& random, u32 frames, u64 addresses) {
  auto ledger = std::make_unique<Ledger>(limit);
  Ledger unsaved(limit);
  Model model, unused;
  for (u32 round = 0; round < 3; round++) {
    for (u32 i = 0; i < frames; i++) {
      Random same = random;
      apply_any_frame(same, addresses, unsaved, unused);
      apply_any_frame(random, addresses, *ledger, model);
    }
    std::string label(random.below(20), 'a' + round);
    ledger->save("checkpoint", label);
    ledger = std::make_unique<Ledger>(limit);
    CHECK(ledger->load("checkpoint") == label);
    compare(unsaved, model), compare(*ledger, model);
    CHECK(history(*ledger) == history(unsaved));
    check_that_damage_is_refused(random);
  }
}

}  // namespace

int main() {
  for_each_seed(20, [](Random& random) {
    u32 frames = random.below(100);
    run(random, frames, 16ull << random.below(20));
  });
  // Enough in each of a few regions for those to become arrays.
  for_each_seed(3, [](Random& random) { run(random, 200, 16384); });
  // Enough for old launches to be forgotten, and for a checkpoint of several pieces.
  for_each_seed(1, [](Random& random) { run(random, kept_launches * 2 / 3, 512); });
}
