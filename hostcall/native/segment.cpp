#include "segment.h"

#include <hostcall/frame.h>
#include <pthread.h>
#include <signal.h>
#include <sys/mman.h>

#include <algorithm>
#include <cstddef>
#include <cstring>
#include <stdexcept>
#include <system_error>
#include <thread>

namespace hostcall {

JobSegment::JobSegment(int descriptor, u32 shift) : shift_(shift) {
  void* memory = mmap(nullptr, bytes(), PROT_READ | PROT_WRITE, MAP_SHARED, descriptor, 0);
  if (memory == MAP_FAILED) throw std::system_error(errno, std::generic_category(), "mmap");
  header_ = static_cast<Header*>(memory);
  notes_ = ring_at(reinterpret_cast<u64>(memory), note_ring, 0);
}

void JobSegment::unmap() {
  if (header_) munmap(header_, bytes());
  header_ = nullptr;
}

Header& JobSegment::header() const {
  if (!header_) throw std::logic_error("the segment is closed");
  return *header_;
}

Ring JobSegment::ring_at(u64 address, u32 id, u64 patience) const {
  Ring ring{};
  ring.units = reinterpret_cast<Unit*>(address + ring_offset(id, shift_));
  ring.host = reinterpret_cast<RingWords*>(address + offsetof(Header, rings)) + id;
  ring.patience = patience;
  ring.shift = ring_shift(id, shift_);
  ring.frame_units =
      std::min<u32>(max_frame_units(ring.shift), header().limits.frame_bytes / sizeof(Unit));
  ring.string_bytes = header().limits.string_bytes;
  ring.limit = 1ull << ring.shift;
  return ring;
}

std::string JobSegment::context(u64 address, u64 patience, bool drop_prints, bool echoes) const {
  auto context = std::make_unique<Context>();
  for (u32 id = 0; id < note_ring; id++)
    context->rings[id] = ring_at(address, id, id == print_ring && drop_prints ? 0 : patience);
  if (Ring& ring = context->rings[print_ring]; echoes) {
    ring.host = reinterpret_cast<RingWords*>(address + offsetof(Header, echo.ring));
    ring.patience *= 2;  // after half of that the echo goes on without the daemon
  }
  context->open = 1;
  context->calls = reinterpret_cast<Calls*>(address + calls_offset(shift_));
  context->heap_port = reinterpret_cast<Port*>(address + offsetof(Header, heap_port));
  return {reinterpret_cast<const char*>(context.get()), offset_in_context(&Context::heaps)};
}

std::vector<std::pair<u64, u64>> JobSegment::unstored() const {
  std::vector<std::pair<u64, u64>> parts{{0, header_bytes}};
  bool closed = header().state == JobState::closed;
  for (u32 id = 0; id < ring_count; id++) {
    const RingWords& words = header().rings[id];
    u64 capacity = 1ull << ring_shift(id, shift_), tail = load(&words.tail);
    u64 units = closed || id == note_ring ? words.settled_head - tail : capacity;
    u64 first = tail & (capacity - 1), before_wrap = std::min(units, capacity - first);
    u64 offset = ring_offset(id, shift_);
    parts.push_back({offset + first * sizeof(Unit), before_wrap * sizeof(Unit)});
    parts.push_back({offset, std::min(units - before_wrap, first) * sizeof(Unit)});
  }
  if (!closed) parts.push_back({calls_offset(shift_), sizeof(Calls)});
  return parts;
}

bool JobSegment::write_note(std::string_view note) {
  std::vector<u32> words(units_for(1 + (note.size() + 3) / 4) * unit_words);
  words[0] = note.size();
  std::memcpy(&words[1], note.data(), note.size());
  u32 units = head_units + words.size() / unit_words;
  if (units > max_frame_units(notes_.shift)) throw std::length_error("a note is too long");

  notes_.limit = load(&header().rings[note_ring].tail) + (1ull << notes_.shift);
  if (notes_.head + units > notes_.limit) return false;
  Frame frame = open_frame(notes_, Group{1}, FrameKind::note, 0, units, 1);
  for (u32 i = 0; i < words.size(); i += unit_words)
    frame.put(head_units + i / unit_words, words[i], words[i + 1], words[i + 2]);
  store(&header().rings[note_ring].settled_head, notes_.head);
  return true;
}

void start_reader(const char* name, std::unique_ptr<JobSegment> segment,
                  std::function<void(const JobSegment&)> read) {
  madvise(&segment->header(), segment->bytes(), MADV_DONTFORK);
  std::thread([name, segment = std::move(segment), read = std::move(read)] {
    sigset_t all;  // the program's signals are for its own threads
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, nullptr);
    pthread_setname_np(pthread_self(), name);
    read(*segment);
  }).detach();
}

}  // namespace hostcall
