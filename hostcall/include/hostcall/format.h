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

// A bit for each letter. A switch would become a table in a constant bank, which precompiled.cu
// lacks.
template <char... letters>
struct LetterSet {
  static constexpr u64 bits = 0;
};
template <char first, char... others>
struct LetterSet<first, others...> {
  static constexpr u64 bits = 1ull << (first - 'A') | LetterSet<others...>::bits;
};

HOSTCALL_INLINE Argument argument_of(char letter, Length length) {
  constexpr u64 integers = LetterSet<'d', 'i', 'u', 'o', 'x', 'X', 'b', 'B'>::bits;
  constexpr u64 reals = LetterSet<'f', 'F', 'e', 'E', 'g', 'G', 'a', 'A'>::bits;
  u64 bit = letter >= 'A' && letter <= 'z' ? 1ull << (letter - 'A') : 0;
  if (bit & integers) return length >= Length::l ? Argument::int64 : Argument::int32;
  if (bit & reals) return Argument::real;  // a device's long double is a double
  if (bit & LetterSet<'c'>::bits) return Argument::int32;
  if (bit & LetterSet<'s'>::bits)
    return length == Length::l ? Argument::wide_string : Argument::string;
  if (bit & LetterSet<'p', 'n'>::bits) return Argument::int64;
  return letter == '%' ? Argument::none : Argument::unknown;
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
