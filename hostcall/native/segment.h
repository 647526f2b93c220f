// The job's side of a segment: it writes notes and the job's header words, and lays out a context.
#pragma once

#include <hostcall/context.h>

#include <functional>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

namespace hostcall {

template <class Member>
size_t offset_in_context(Member Context::* member) {
  static Context sample;
  return reinterpret_cast<const char*>(&(sample.*member)) - reinterpret_cast<const char*>(&sample);
}

// A mapping of the segment, as the job uses it.
class JobSegment {
 public:
  JobSegment(int descriptor, u32 shift);
  ~JobSegment() { unmap(); }
  JobSegment(const JobSegment&) = delete;

  void unmap();
  Header& header() const;
  Calls& calls() const {
    return *reinterpret_cast<Calls*>(reinterpret_cast<char*>(&header()) + calls_offset(shift_));
  }
  void set_state(JobState state) { __atomic_store(&header().state, &state, __ATOMIC_RELEASE); }
  u32 shift() const { return shift_; }
  u64 bytes() const { return segment_bytes(shift_); }

  // The context of a device that sees this segment at `address`, less the part that is kept.
  std::string context(u64 address, u64 patience, bool drop_prints, bool echoes) const;

  // The offsets and sizes of the parts that a daemon would still need.
  std::vector<std::pair<u64, u64>> unstored() const;

  // False if the ring is full. A note is never dropped, so the caller keeps it and tries again.
  // One thread at a time.
  bool write_note(std::string_view note);

 private:
  Ring ring_at(u64 address, u32 id, u64 patience) const;

  Header* header_;
  u32 shift_;
  Ring notes_;
};

// Starts a thread with a mapping of its own, since the job may let go of the segment at any time.
void start_reader(const char* name, std::unique_ptr<JobSegment> segment,
                  std::function<void(const JobSegment&)> read);

}  // namespace hostcall
