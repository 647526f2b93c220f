// The ledger as a flat file of 64-bit words, in checksummed pieces. docs/reference/store.md has the
// order.
#include <fcntl.h>
#include <unistd.h>

#include <system_error>

#include "checksum.h"
#include "ledger.h"

namespace hostcall {
namespace {

constexpr size_t piece_words = 1 << 13;  // and then their checksum

// An open checkpoint, and the piece that is being read or written.
class File {
 public:
  File(const std::filesystem::path& path, int flags)
      : path_(path), file_(open(path.c_str(), flags | O_CLOEXEC, 0600)) {
    if (file_ < 0) fail(errno);
  }
  ~File() { close(file_); }

 protected:
  [[noreturn]] void fail(int error) const {
    throw std::system_error(error, std::generic_category(), path_.string());
  }
  u64 sum(size_t count) { return checksum(words_.data(), count * sizeof(u64), pieces_++); }

  const std::filesystem::path path_;
  const int file_;
  std::vector<u64> words_;
  u64 pieces_ = 0;
};

// Writes words, with a checksum after each piece.
class Writer : File {
 public:
  explicit Writer(const std::filesystem::path& path) : File(path, O_WRONLY | O_CREAT | O_TRUNC) {}

  void operator()(const auto&... values) { (put(values), ...); }

  void finish() {
    flush();
    if (fdatasync(file_)) fail(errno);
  }

 private:
  void put(u64 word) {
    words_.push_back(word);
    if (words_.size() == piece_words) flush();
  }

  void flush() {
    words_.push_back(sum(words_.size()));
    ssize_t bytes = words_.size() * sizeof(u64);
    ssize_t written = write(file_, words_.data(), bytes);
    if (written != bytes) fail(written < 0 ? errno : ENOSPC);
    words_.clear();
  }
};

// Reads words, and throws if a piece is damaged.
class Reader : File {
 public:
  explicit Reader(const std::filesystem::path& path) : File(path, O_RDONLY) {}

  void operator()(auto&... values) { ((values = next()), ...); }

  u64 next() {
    if (at_ == words_.size()) refill();
    return words_[at_++];
  }

  u64 below(u64 limit) {
    u64 word = next();
    require(word < limit);
    return word;
  }

  void require(bool intact) const {
    if (!intact) fail(EBADMSG);
  }

 private:
  void refill() {
    words_.resize(piece_words + 1);
    ssize_t count = read(file_, words_.data(), words_.size() * sizeof(u64)) / 8 - 1;
    require(count > 0 && words_[count] == sum(count));
    words_.resize(count);
    at_ = 0;
  }

  size_t at_ = 0;
};

// Each list of fields serves both directions.
void account_fields(auto& file, auto& a) { file(a.mallocs, a.frees, a.live_bytes, a.peak_bytes); }

void kernel_fields(auto& file, auto& kernel) {
  account_fields(file, kernel);
  for (auto& count : kernel.sizes) file(count);
}

void site_fields(auto& file, auto& site) {
  account_fields(file, site);
  file(site.launches, site.last_launch, site.last_rise, site.most_held, site.touched_by);
}

void launch_fields(auto& file, auto& launch) {
  account_fields(file, launch);
  file(launch.kernel, launch.launch, launch.order, launch.recent);
}

void origin_fields(auto& file, auto& origin) {
  auto& head = origin.head;
  file(head.label, head.block_x, head.block_yz, head.warp, head.time_low, head.time_high,
       head.launch, origin.uniform, origin.position, origin.bytes);
}

}  // namespace

void Ledger::save(const std::filesystem::path& path, std::string_view label) const {
  Writer file(path);
  file(label.size());
  for (size_t at = 0; at < label.size(); at += 8) {
    u64 word = 0;
    label.copy(reinterpret_cast<char*>(&word), 8, at);
    file(word);
  }
  file(launch_count_, exact_, overfull_, kernels_.size());
  for (auto& kernel : kernels_) kernel_fields(file, kernel);
  for (const History& history : histories_) {
    file(history.shift, history.points.size());
    for (auto& point : history.points) file(point.time, point.live_bytes, point.peak_bytes);
  }
  file(sites_.size());
  for (auto& site : sites_) site_fields(file, site);
  file(launches_.size());
  for (auto& launch : launches()) launch_fields(file, launch);
  file(origins_.size());
  for (const Origin& origin : origins_) {
    file(origin.head.lanes);
    if (origin.head.lanes) {
      origin_fields(file, origin);
      file(origin.launch->kernel);
    }
  }
  file(blocks_.size());
  // Sizes have 40 bits and addresses 56.
  blocks_.for_each([&](const LiveBlock& block) {
    file(block.address << 8 | block.size >> 32, block.size << 32 | block.origin << 5 | block.lane);
  });
  file.finish();
}

size_t Ledger::saved_bytes() const {
  size_t live_origins = origins_.size() - free_origins_.size();
  size_t points = 0;
  for (const History& history : histories_) points += history.points.size();
  return sizeof(u64) *
         (47 * kernels_.size() + 3 * points + 9 * sites_.size() + 8 * launches_.size() +
          origins_.size() + 11 * live_origins + 2 * blocks_.size());
}

std::string Ledger::load(const std::filesystem::path& path) {
  Reader file(path);
  std::string label;
  for (u64 size = file.next(); label.size() < size;) {
    u64 word = file.next();
    label.append(reinterpret_cast<const char*>(&word), std::min<u64>(8, size - label.size()));
  }
  file(launch_count_, exact_, overfull_);
  for (u64 n = file.next(); n--;) kernel_fields(file, kernels_.emplace_back());
  histories_.resize(kernels_.size());
  for (History& history : histories_) {
    history.shift = file.below(64);
    history.points.resize(file.below(History::most_points + 1));
    for (auto& point : history.points) file(point.time, point.live_bytes, point.peak_bytes);
  }
  for (u64 n = file.next(); n--;) site_fields(file, sites_.emplace_back());
  for (u64 n = file.next(); n--;) {
    LaunchAccount launch;
    launch_fields(file, launch);
    auto [found, added] = launches_.try_emplace({launch.kernel, launch.launch}, launch);
    file.require(added && launch.kernel < kernels_.size());
    if (launch.recent) recent_launches_.push_back(&found->second);
  }
  for (u64 n = file.below(max_live_blocks + 1); n--;) {
    Origin& origin = origins_.emplace_back();
    if (!(origin.head.lanes = file.next())) {
      free_origins_.push_back(origins_.size() - 1);
      continue;
    }
    origin_fields(file, origin);
    auto launch = launches_.find({file.next(), origin.head.launch});
    file.require(launch != launches_.end() && origin.head.site() < sites_.size());
    origin.launch = &launch->second;
  }
  for (u64 n = file.below(max_live_blocks + 1); n--;) {
    u64 first = file.next(), second = file.next();
    LiveBlock block{first >> 8, (first & 255) << 32 | second >> 32, u32(second) >> 5,
                    u32(second & 31)};
    file.require(block.origin < origins_.size() &&
                 origins_[block.origin].head.lanes >> block.lane & 1 && !blocks_.insert(block));
  }
  return label;
}

}  // namespace hostcall
