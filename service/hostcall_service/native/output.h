// Reading a job's output: pages of text, filtered and then formatted in parallel.
#pragma once

#include <hostcall/page_layout.h>

#include <atomic>
#include <map>

#include "log.h"
#include "reading/site_formats.h"

namespace hostcall {

// Which printf calls a reader wants.
struct Filter {
  std::optional<std::vector<bool>> sites;
  std::vector<u32> block, thread;  // the coordinates that are left out match anything
  u64 since = 0;                   // on the device's clock
};

// What one batch gave.
struct Part {
  Text text;
  std::vector<Record> records;
  std::map<u32, u32> sites;  // those that printed, and their problems
  Cursor next;
  bool intact = true, whole = true;

  size_t size() const { return text.size() + records.size() * sizeof(Record); }
};

// A gap, and then calls with no gap between them.
struct Page {
  u64 lost = 0;
  std::vector<Part> parts;
  Cursor next;

  // That of all parts, one after another.
  void copy_text(char* to) const;
};

// The `launch`, `block_x`, `block_yz`, `warp` and `lanes` of a FrameHead.
using Warp = std::array<u32, 5>;

// Makes pages of text from a print log.
class Output {
 public:
  explicit Output(std::shared_ptr<Log> log) : log_(std::move(log)) {}

  SiteFormats formats;

  // Reads from `from` up to the offset `end`. Text and records stay within about `budget` bytes.
  Page read(Cursor from, u64 end, const Filter& filter, bool with_records, size_t budget);

  Cursor seek_sequence(u64 sequence) const;
  Cursor seek_position(u64 position) const;

  // The threads that are in the middle of a line at the cursor, as far as the log shortly before it
  // shows.
  std::vector<Warp> unfinished(Cursor at) const;

 private:
  void format_batch(const LogView& view, const Batch& batch, u64 from, const Filter& filter,
                    bool with_records, size_t budget, Part& part) const;

  std::shared_ptr<Log> log_;
  std::atomic<double> growth_ = 4;  // bytes of page for a byte of log, lately
};

}  // namespace hostcall
