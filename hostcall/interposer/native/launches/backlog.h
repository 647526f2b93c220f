// What a stream has been given and is not known to have finished, with an event after each piece.
// The last few finished pieces stay too, since they can explain a failure.
// It is in the process's own memory, so the arguments of launches reach no one else.
#pragma once

#include <algorithm>
#include <memory>
#include <span>
#include <vector>

#include "launches/kernel.h"

namespace hostcall {

// A piece of a stream's work.
struct Unfinished {
  enum Kind : u8 { launch, replay, copy, wait } kind;  // a memset counts as a copy
  u16 slot = no_slot;
  u32 stack = 0;     // of a copy: a position in the log's text, plus one
  u32 shared = 0;    // a launch's bytes of dynamic shared memory
  u32 size = 0;      // of its arguments
  u64 start = 0;     // of those, among all that the stream has had
  u64 progress = 0;  // of the slot, once this is done. Zero if that tells nothing.
  CUevent event = nullptr;
  Grouping grouping = {};
  // A replay's Replayed, or a launch's Kernel, which it may not own while the context has that.
  std::shared_ptr<const void> code = {};

  bool is_launch() const { return kind == launch || kind == replay; }
  u64 last_launch() const { return progress / 2; }
};

// Hold the process's mutex. A piece keeps its index for as long as it is here.
class Backlog {
 public:
  u64 first() const { return dropped_ + done_; }
  u64 last() const { return end() - 1; }
  u64 end() const { return dropped_ + pieces_.size(); }
  bool empty() const { return done_ == pieces_.size(); }
  std::span<Unfinished> pieces() { return std::span(pieces_).subspan(done_); }
  std::span<Unfinished> finished() { return std::span(pieces_).first(done_).last(kept()); }
  Unfinished* at(u64 index) {
    return index >= first() && index < end() ? &pieces_[index - dropped_] : nullptr;
  }

  // With room for so many bytes of arguments.
  Unfinished& add(Unfinished::Kind kind, u32 size);
  std::span<char> arguments(const Unfinished& piece) {
    return {bytes_.data() + (piece.start - dropped_bytes_), piece.size};
  }

  // Asks for the memory that the next piece will take.
  void prefetch() const;

  // Finishes the pieces before that index, and adds their events to `spare`.
  void finish(u64 index, std::vector<CUevent>& spare);

 private:
  size_t kept() const { return std::min<size_t>(done_, 64); }

  std::vector<Unfinished> pieces_;
  std::vector<char> bytes_;
  size_t done_ = 0, used_bytes_ = 0;
  u64 dropped_ = 0, dropped_bytes_ = 0;
};

}  // namespace hostcall
