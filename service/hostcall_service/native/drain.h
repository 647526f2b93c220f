// The daemon's side of a segment.
#pragma once

#include <array>
#include <atomic>
#include <chrono>
#include <deque>
#include <memory>
#include <string>

#include "read_ahead.h"
#include "write_quota.h"

namespace hostcall {

// Moves frames from one ring to its log.
class RingDrain {
 public:
  RingDrain(Header* header, RingId id, u32 job_shift, std::shared_ptr<Log> log, WriteQuota& quota);

  // Stores one batch, if there is one. Returns whether it did.
  bool pass();

  // Stores all that is left, stepping over torn frames. Only for a ring that has no living writer,
  // since a torn frame looks just like one whose warp has been preempted. Call `ignore_quota`
  // first.
  void sweep();

  // Stores what is in the ring now, even if its writer goes on.
  void catch_up();

  // From now on it neither heeds the quota nor waits for room: there will be no later chance.
  void ignore_quota() { ignores_quota_ = true; }

  // Begins a new chunk of the log, so that all before it can be evicted. Returns whether it did.
  bool start_chunk();

  // The share of the ring that waits to be stored.
  double fill() const;

  bool corrupt() const;
  bool settled() const;
  bool overflowed() const;
  void close() {
    ahead_.stop();
    log_->close();
  }

  // Empty, or why the ring has been set aside or its log could not be written.
  std::string problem() const;

 private:
  using Clock = std::chrono::steady_clock;

  bool heartbeat_due();
  bool follow_skip();
  bool skip_torn(u64 limit);
  bool store(const std::vector<NewBatch>& batches, int refusal = 0);
  bool past_note_limit() const;
  int append(const std::vector<NewBatch>& batches, u64 chunk_bytes);
  bool store_loss();
  void publish();

  const RingId id_;
  const RingReader ring_;
  ReadAhead ahead_{ring_};
  RingWords& words_;
  const EchoWords* const echo_;  // for the print ring alone
  std::shared_ptr<Log> log_;
  WriteQuota& quota_;
  u64 position_;
  Totals totals_;
  bool loss_unstored_ = false;
  std::optional<Clock::time_point> waiting_since_;  // for a grant
  Clock::time_point last_heartbeat_;
  std::atomic<int> problem_code_ = 0;  // an errno, or one of drain.cpp's own; read with no lock
  bool ended_ = false, ignores_quota_ = false;
};

// One job's shared memory, mapped, with a drain for each of its rings.
class Segment {
 public:
  // `logs` is in the order of RingId. Draining resumes where they end.
  Segment(int descriptor, u32 shift, JobLimits limits,
          const std::array<std::shared_ptr<Log>, ring_count>& logs,
          std::shared_ptr<WriteQuota> quota);
  ~Segment();

  // Gives each ring one turn. Returns whether anything was stored.
  bool pass();

  // A job notes a site before any frame can name it, so after this the log has the sites of all the
  // frames that were stored before.
  void catch_up_notes();

  // Stores what is in the rings now, for a daemon that is stopping.
  void catch_up();

  // As RingDrain's.
  bool start_chunk(u32 ring);

  // Stores the rest, when the job has detached or ended.
  void finish();

  bool closed() const { return state() == JobState::closed; }
  bool context_dead() const { return state() == JobState::context_dead; }
  bool is_idle() const { return __atomic_load_n(&header_->is_idle, __ATOMIC_RELAXED); }
  u64 heap_reserved() const { return __atomic_load_n(&header_->heap_reserved, __ATOMIC_RELAXED); }
  bool overflowed(u32 ring) const { return rings_.at(ring).overflowed(); }
  bool corrupt(u32 ring) const { return rings_.at(ring).corrupt(); }
  double fill(u32 ring) const { return rings_.at(ring).fill(); }
  std::vector<std::string> problems() const;  // by ring, and empty where there is none

  // The same for all the segments of one user.
  const void* owner() const { return quota_.get(); }

  // The words and the tag of each marker, and of the caller of each call that has no answer.
  using Place = std::array<u32, 4>;
  std::vector<Place> markers() const;
  std::vector<Place> waiting_calls() const;

 private:
  JobState state() const;
  void sweep();

  std::mutex mutex_;
  const std::shared_ptr<WriteQuota> quota_;
  Header* header_;
  const Calls* calls_;
  u64 bytes_;
  std::deque<RingDrain> rings_;
  bool swept_ = false, finished_ = false;
};

}  // namespace hostcall
