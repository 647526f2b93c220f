#include "site_formats.h"

#include <mutex>

namespace hostcall {

void take_inline_format(StoredFrame& frame, Format& format) {
  u32 measured = frame.body.read<u32>();
  u32 size = std::min(measured & text_length, max_format_bytes);
  u32 words = 1 + (size + 3) / 4;
  format.parse(frame.body.bytes(size), measured);
  frame.body.take(units_for(words) * unit_words - words);
}

void SiteFormats::set(u32 site, std::string format) {
  std::unique_lock lock(mutex_);
  by_site_.try_emplace(site, std::move(format));
}

void SiteFormats::take(StoredFrame& frame, Format& format) const {
  if (frame.head.kind() == FrameKind::print) return take_inline_format(frame, format);
  std::shared_lock lock(mutex_);  // the strings never move or change
  auto found = by_site_.find(frame.head.site());
  if (found == by_site_.end()) return format.set_unknown();
  format.parse(found->second, 0);
}

}  // namespace hostcall
