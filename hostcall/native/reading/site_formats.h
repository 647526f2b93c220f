// Finding a frame's format.
#pragma once

#include <shared_mutex>
#include <string>
#include <unordered_map>

#include "formatter.h"

namespace hostcall {

// The formats that frames leave out, since the site table has them. Any thread may use it.
class SiteFormats {
 public:
  void set(u32 site, std::string format);

  // Takes a print frame's format from its shared part, or else from here.
  void take(StoredFrame& frame, Format& format) const;

 private:
  mutable std::shared_mutex mutex_;
  std::unordered_map<u32, std::string> by_site_;
};

// The formats of a batch's print frames, which it is given in turn. One from the table is parsed
// once for each run of frames from its site.
class BatchFormats {
 public:
  explicit BatchFormats(const SiteFormats& table) : table_(table) {}

  // Valid until the next call.
  const Format& take(StoredFrame& frame) {
    bool is_known = frame.head.kind() == FrameKind::print_known;
    if (!is_known || frame.head.site() != known_site_) table_.take(frame, format_);
    known_site_ = is_known ? frame.head.site() : max_sites;
    return format_;
  }

 private:
  const SiteFormats& table_;
  Format format_;
  u32 known_site_ = max_sites;  // whose format that is, if it is from the table
};

// Takes the format that a print or failure frame carries.
void take_inline_format(StoredFrame& frame, Format& format);

}  // namespace hostcall
