// Makes the text of a printf call from its stored arguments, byte for byte as glibc would in a
// UTF-8 locale. It is several times faster than snprintf because a format is parsed once for many
// calls.
#pragma once

#include <hostcall/format.h>

#include <memory>

#include "frames.h"

namespace hostcall {

// Where the text cannot be what the caller meant. hostcall/wire/queries/pages.py words each.
enum Problem : u32 {
  null_format = 1,
  bad_conversion = 2,
  null_string = 4,
  cut = 8,
  no_format = 16,
  no_arguments = 32
};

constexpr size_t max_call_text = 64 << 10;
inline size_t call_text_limit = max_call_text;  // the configuration's, set before any thread runs

// A string that grows without being filled with zeros first.
class Text {
 public:
  // Room for `count` more bytes, which `advance` then claims.
  char* room(size_t count) {
    if (size_ + count > capacity_) grow(size_ + count);
    return data_.get() + size_;
  }
  void advance(size_t count) { size_ += count; }
  void append(std::string_view part) {
    char* at = room(part.size());
    if (part.size() > 8)
      std::memcpy(at, part.data(), part.size());
    else
      for (char c : part) *at++ = c;
    size_ += part.size();
  }
  void fill(char c, size_t count) {
    if (count) {
      std::memset(room(count), c, count);
      size_ += count;
    }
  }
  void truncate(size_t size) { size_ = size; }
  size_t size() const { return size_; }
  std::string_view view() const { return {data_.get(), size_}; }

 private:
  void grow(size_t needed);

  std::unique_ptr<char[]> data_;
  size_t size_ = 0, capacity_ = 0;
};

// A printf format, parsed.
class Format {
 public:
  // `flags` are those of a Text word. The format must outlive this object's use of it.
  void parse(std::string_view format, u32 flags);

  // For a frame whose format is missing from the site table.
  void set_unknown();

  // Appends the text of one call, and returns its problems.
  u32 render(std::span<const u32> row, Text& out) const;

  // Where a call's text ends, if the format alone tells.
  enum Ending { newline, mid_line, either };
  Ending ending() const { return ending_; }

 private:
  // Plain text, and then a conversion.
  struct Piece {
    std::string_view literal;
    Conversion conversion;  // after the literal, unless its argument is `unknown`
  };

  std::vector<Piece> pieces_;
  u32 problems_ = 0;
  Ending ending_ = either;
};

}  // namespace hostcall
