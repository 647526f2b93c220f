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

// Takes the format that a print or failure frame carries.
void take_inline_format(StoredFrame& frame, Format& format);

}  // namespace hostcall
