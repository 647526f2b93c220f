#include "launches/backlog.h"

#include <cstring>

#include "process/prefetch.h"

namespace hostcall {

Unfinished& Backlog::add(Unfinished::Kind kind, u32 size) {
  if (used_bytes_ + size > bytes_.size()) [[unlikely]]
    bytes_.resize(2 * (used_bytes_ + size));
  Unfinished& piece = pieces_.emplace_back();
  piece.kind = kind;
  piece.size = size;
  piece.start = dropped_bytes_ + std::exchange(used_bytes_, used_bytes_ + size);
  return piece;
}

void Backlog::prefetch() const {
  u64 piece = u64(pieces_.data() + pieces_.size()), bytes = u64(bytes_.data() + used_bytes_);
  for (u64 address : {piece + sizeof(Unfinished) - 1, bytes + 64, bytes + 128})
    prefetch_to_write(reinterpret_cast<void*>(address));
}

void Backlog::finish(u64 index, std::vector<CUevent>& spare) {
  for (; first() < index; done_++)
    if (CUevent event = pieces_[done_].event) spare.push_back(event);
  size_t old = done_ - kept();
  if (!old || 2 * old < pieces_.size()) return;  // so each piece is moved about once
  size_t unused = pieces_[old].start - dropped_bytes_;
  used_bytes_ -= unused;
  if (used_bytes_) std::memmove(bytes_.data(), bytes_.data() + unused, used_bytes_);
  dropped_bytes_ += unused;
  pieces_.erase(pieces_.begin(), pieces_.begin() + old);
  dropped_ += old;
  done_ -= old;
}

}  // namespace hostcall
