// The grammar of a printf format. The device, the PTX pass and the daemon all parse with it, so
// they cannot disagree about which bytes belong to which argument.
#pragma once

#include "layout.h"

namespace hostcall {

enum class Argument : u8 { unknown, none, int32, int64, real, string, wide_string };
enum class Length : u8 { none, hh, h, l, ll, L };
enum Flag : u8 { left = 1, plus = 2, space = 4, alternate = 8, zero = 16 };

constexpr int absent = -1;
constexpr int starred = -2;  // an int argument gives the value

// One conversion of a format, such as %-8.3lld.
struct Conversion {
  u32 end;  // the index after the letter
  int width = absent;
  int precision = absent;
  u8 flags = 0;
  Length length = Length::none;
  char letter = 0;
  Argument argument = Argument::unknown;  // an unknown conversion takes none, even for its stars
};

// A place in a format, which reads as zero past the end.
struct FormatCursor {
  const char* format;
  u32 at, size;

  HOSTCALL_INLINE char peek() const { return at < size ? format[at] : 0; }
  HOSTCALL_INLINE bool take(char c) {
    if (peek() != c) return false;
    at++;
    return true;
  }

  HOSTCALL_INLINE int number(int otherwise) {
    if (take('*')) return starred;
    if (u8(peek() - '0') > 9) return otherwise;
    int value = 0;
    for (u8 digit; (digit = peek() - '0') <= 9; at++)
      if (value < 100000000) value = value * 10 + digit;  // far past any text that we would keep
    return value;
  }
};

HOSTCALL_INLINE Argument argument_of(char letter, Length length) {
  switch (letter) {
    case 'd':
    case 'i':
    case 'u':
    case 'o':
    case 'x':
    case 'X':
    case 'b':
    case 'B': return length >= Length::l ? Argument::int64 : Argument::int32;
    case 'f':
    case 'F':
    case 'e':
    case 'E':
    case 'g':
    case 'G':
    case 'a':
    case 'A': return Argument::real;  // a device's long double is a double
    case 'c': return Argument::int32;
    case 's': return length == Length::l ? Argument::wide_string : Argument::string;
    case 'p':
    case 'n': return Argument::int64;
    case '%': return Argument::none;
    default: return Argument::unknown;
  }
}

// Parses the conversion whose percent sign is at `percent`.
HOSTCALL_INLINE Conversion parse_conversion(const char* format, u32 percent, u32 size) {
  FormatCursor in{format, percent + 1, size};
  Conversion c{};
  for (;; in.at++) {
    char next = in.peek();
    if (next == '-')
      c.flags |= left;
    else if (next == '+')
      c.flags |= plus;
    else if (next == ' ')
      c.flags |= space;
    else if (next == '#')
      c.flags |= alternate;
    else if (next == '0')
      c.flags |= zero;
    else if (next != '\'')
      break;  // the C locale does not group digits
  }
  c.width = in.number(absent);
  if (in.take('.')) c.precision = in.number(0);

  if (in.take('h'))
    c.length = in.take('h') ? Length::hh : Length::h;
  else if (in.take('l'))
    c.length = in.take('l') ? Length::ll : Length::l;
  else if (in.take('z') || in.take('t') || in.take('j') || in.take('q'))
    c.length = Length::ll;
  else if (in.take('L'))
    c.length = Length::L;

  c.letter = in.peek();
  c.end = in.at < size ? in.at + 1 : size;
  c.argument = argument_of(c.letter, c.length);
  return c;
}

// Calls `visit(conversion)` for each conversion that is known.
template <class Visit>
HOSTCALL_INLINE void for_each_conversion(const char* format, u32 size, Visit visit) {
  for (u32 at = 0; at < size;) {
    if (format[at] != '%') {
      at++;
      continue;
    }
    Conversion conversion = parse_conversion(format, at, size);
    if (conversion.argument != Argument::unknown) visit(conversion);
    at = conversion.end;
  }
}

// The buffer that CUDA's compilers pass to vprintf: each argument at a multiple of its own size.
struct ArgumentOffsets {
  u32 used = 0;
  int count = 0;

  HOSTCALL_INLINE u32 next(u32 bytes) {
    u32 offset = (used + bytes - 1) & ~(bytes - 1);
    used = offset + bytes;
    count++;
    return offset;
  }
};

}  // namespace hostcall
