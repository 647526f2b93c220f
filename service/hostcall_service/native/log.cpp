#include "log.h"

#include <fcntl.h>
#include <sys/uio.h>
#include <unistd.h>

#include <algorithm>
#include <charconv>
#include <cstdio>
#include <cstring>
#include <system_error>

#include "checksum.h"

namespace hostcall {
namespace {

constexpr u32 batch_magic = 0x31424348;  // "HCB1"

std::string chunk_path(const std::filesystem::path& prefix, u64 offset) {
  char suffix[18];
  std::snprintf(suffix, sizeof suffix, ".%016llx", offset);
  return prefix.string() + suffix;
}

u32 head_checksum(const BatchHead& head, u64 offset) {
  return u32(
      checksum(&head.body_checksum, sizeof head - offsetof(BatchHead, body_checksum), offset));
}

bool intact(const BatchHead& head, u64 offset) {
  return head.magic == batch_magic && head.head_checksum == head_checksum(head, offset) &&
         head.bytes <= max_batch_bytes && head.bytes % unit_payload == 0 &&
         head.count <= head.totals.records;
}

}  // namespace

u64 frames_checksum(std::span<const u32> frames) {
  return checksum(frames.data(), frames.size_bytes(), 0);
}

LogView::LogView(std::filesystem::path prefix, LogState state)
    : prefix_(std::move(prefix)), state_(std::move(state)) {}

LogView::~LogView() {
  for (auto [chunk, file] : files_)
    if (file >= 0) ::close(file);
}

size_t LogView::chunk_of(u64 offset) const {
  return std::ranges::upper_bound(state_.chunks, offset) - state_.chunks.begin() - 1;
}

int LogView::open_chunk(size_t chunk) {
  if (!files_.contains(chunk)) {
    std::string path = chunk_path(prefix_, state_.chunks[chunk]);
    int file = open(path.c_str(), O_RDONLY | O_CLOEXEC);
    // A chunk that is gone is a gap. One that cannot be opened must not pass for one.
    if (file < 0 && errno != ENOENT) throw std::system_error(errno, std::generic_category(), path);
    files_[chunk] = file;
  }
  return files_[chunk];
}

std::optional<Batch> LogView::batch_from(u64 offset) {
  if (state_.chunks.empty()) return std::nullopt;
  offset = std::max(offset, state_.chunks.front());
  while (offset < state_.end) {
    size_t chunk = chunk_of(offset);
    int file = open_chunk(chunk);
    u64 start = state_.chunks[chunk];
    Batch batch{offset, {}};
    if (pread(file, &batch.head, sizeof batch.head, offset - start) == sizeof batch.head) {
      if (intact(batch.head, offset)) return batch;
      size_t most = max_chunk_bytes + max_batch_bytes;
      auto rest = std::make_unique_for_overwrite<char[]>(most);
      ssize_t size = pread(file, rest.get(), most, offset - start);
      for (ssize_t at = 1; at + ssize_t(sizeof batch.head) <= size; at++) {
        std::memcpy(static_cast<void*>(&batch.head), &rest[at], sizeof batch.head);
        batch.offset = offset + at;
        if (batch.offset < state_.end && intact(batch.head, batch.offset)) return batch;
      }
    }
    if (chunk + 1 == state_.chunks.size()) break;
    offset = state_.chunks[chunk + 1];
  }
  return std::nullopt;
}

bool LogView::read(const Batch& batch, std::vector<u32>& words) const {
  size_t chunk = chunk_of(batch.offset);
  u32 bytes = batch.head.bytes;
  words.resize(bytes / sizeof(u32));
  u64 at = batch.offset - state_.chunks[chunk] + sizeof(BatchHead);
  return pread(files_.at(chunk), words.data(), bytes, at) == bytes &&
         frames_checksum(words) == batch.head.body_checksum;
}

Log::Log(std::filesystem::path prefix, u64 known) : prefix_(std::move(prefix)) {
  std::string stem = prefix_.filename().string() + ".";
  for (const auto& entry : std::filesystem::directory_iterator(prefix_.parent_path())) {
    std::string name = entry.path().filename();
    const char* end = name.data() + name.size();
    u64 offset = 0;
    if (name.starts_with(stem) && name.size() == stem.size() + 16 &&
        std::from_chars(end - 16, end, offset, 16).ptr == end)
      state_.chunks.push_back(offset);
  }
  std::ranges::sort(state_.chunks);

  // Only the last batch can be torn, and then the file ends inside it.
  for (size_t chunk = state_.chunks.size(); chunk-- && !state_.end;) {
    u64 start = state_.chunks[chunk];
    u64 end = start + std::filesystem::file_size(chunk_path(prefix_, start));
    LogView view(prefix_, {{start}, end, 0, {}});
    for (auto b = view.batch_from(start); b && b->end() <= end; b = view.batch_from(b->end())) {
      state_.end = b->end();
      state_.position = b->head.end_position();
      state_.totals = b->head.totals;
    }
  }
  std::erase_if(state_.chunks, [&](u64 start) { return start >= state_.end; });
  state_.totals.discarded += known - std::min(known, state_.totals.sequence());
}

LogState Log::state() const {
  std::lock_guard lock(mutex_);
  return state_;
}

Totals Log::totals() const {
  std::lock_guard lock(mutex_);
  return state_.totals;
}

u64 Log::end() const {
  std::lock_guard lock(mutex_);
  return state_.end;
}

int Log::append(const std::vector<NewBatch>& batches, const Totals& totals, u64 chunk_bytes,
                u64 to_come) {
  std::unique_lock lock(mutex_);
  u64 offset = state_.end;
  bool fresh = state_.chunks.empty() || offset - state_.chunks.back() >= chunk_bytes;
  u64 start = fresh ? offset : state_.chunks.back();
  lock.unlock();
  if (fresh) close();
  if (file_ < 0) {
    file_ = open(chunk_path(prefix_, start).c_str(), O_WRONLY | O_CREAT | O_CLOEXEC, 0600);
    if (file_ < 0 || ftruncate(file_, offset - start)) {
      int error = errno;
      close();
      return error;
    }
  }

  BatchHead head{batch_magic, 0, 0, 0, 0, 0, totals};
  for (const NewBatch& batch : batches) head.totals.records -= batch.count;
  std::vector<iovec> pieces;
  u64 end = offset;
  for (auto [words, position, count, known] : batches) {
    auto body = words.subspan(batch_head_words);
    u64 sum = known ? *known : frames_checksum(body);
    head = {batch_magic, 0, sum, u32(body.size_bytes()), count, position, head.totals};
    head.totals.records += count;
    head.head_checksum = head_checksum(head, end);
    std::memcpy(words.data(), &head, sizeof head);
    pieces.push_back({words.data(), words.size_bytes()});
    end += words.size_bytes();
  }

  // Writes are a fifth faster where the file system has found the room already. If it cannot, they
  // will say so themselves.
  if (to_come && end > reserved_) {
    reserved_ = std::max(end, std::min(end + to_come, start + chunk_bytes));
    fallocate(file_, FALLOC_FL_KEEP_SIZE, offset - start, reserved_ - offset);
  }

  for (u64 at = offset; at < end;) {  // a short write names no cause
    ssize_t written = pwritev(file_, pieces.data(), pieces.size(), at - start);
    if (written <= 0) {
      int error = written ? errno : EIO;
      close();
      if (fresh) unlink(chunk_path(prefix_, start).c_str());
      return error;  // otherwise the next append cuts off what was written
    }
    at += written;
    for (iovec& piece : pieces) {
      size_t done = std::min<size_t>(written, piece.iov_len);
      piece = {static_cast<char*>(piece.iov_base) + done, piece.iov_len - done};
      written -= done;
    }
  }

  lock.lock();
  if (fresh) state_.chunks.push_back(start);
  state_.end = end;
  state_.position = head.end_position();
  state_.totals = totals;
  return 0;
}

void Log::count_loss(const Totals& totals) {
  std::lock_guard lock(mutex_);
  state_.totals = totals;
}

u64 Log::evict(u64 end, bool finished) {
  std::unique_lock lock(mutex_);
  std::vector<u64>& chunks = state_.chunks;
  if (chunks.size() < (finished ? 1 : 2)) return 0;
  u64 start = chunks[0];
  u64 next = chunks.size() > 1 ? chunks[1] : state_.end;
  if (next > end) return 0;
  chunks.erase(chunks.begin());
  lock.unlock();
  std::filesystem::remove(chunk_path(prefix_, start));
  return next - start;
}

u64 Log::evicted() const {
  LogView now = view();
  if (!now.state().chunks.empty() && !now.state().chunks[0]) return 0;
  auto first = now.batch_from(0);
  return first ? first->head.totals.records - first->head.count : now.state().totals.records;
}

void Log::close() {
  if (file_ >= 0) ::close(file_);
  file_ = -1;
  reserved_ = 0;
}

}  // namespace hostcall
