#include "formatter.h"

#include <charconv>
#include <cmath>
#include <cstdio>
#include <string>

namespace hostcall {
namespace {

constexpr std::string_view cut_mark = "[cut]";

// Clamping to these changes nothing in the first `max_call_text` bytes of a sane field.
constexpr int max_precision = max_call_text + 1024, max_width = 3 * max_call_text;

constexpr auto powers_of_ten = [] {
  std::array<u64, 20> powers{1};
  for (size_t i = 1; i < powers.size(); i++) powers[i] = powers[i - 1] * 10;
  return powers;
}();

constexpr auto digit_pairs = [] {
  std::array<std::array<char, 2>, 100> pairs;
  for (int i = 0; i < 100; i++) pairs[i] = {char('0' + i / 10), char('0' + i % 10)};
  return pairs;
}();

// Lays out a prefix, leading zeros and a body within the width.
void field(Text& out, const Conversion& c, std::string_view prefix, size_t zeros,
           std::string_view body, bool may_pad_with_zeros) {
  size_t size = prefix.size() + zeros + body.size();
  size_t padding = c.width > int(size) ? c.width - size : 0;
  if (may_pad_with_zeros && (c.flags & (zero | left)) == zero) {
    zeros += padding;
    padding = 0;
  }
  if (!(c.flags & left)) out.fill(' ', padding);
  out.append(prefix);
  out.fill('0', zeros);
  out.append(body);
  if (c.flags & left) out.fill(' ', padding);
}

void text_field(Text& out, const Conversion& c, std::string_view body) {
  field(out, c, {}, 0, body, false);
}

char sign_of(const Conversion& c, bool negative) {
  return negative ? '-' : c.flags & plus ? '+' : c.flags & space ? ' ' : 0;
}

void integer(Text& out, const Conversion& c, u64 value) {
  char letter = c.letter;
  char prefix[3], *prefix_end = prefix;
  if (letter == 'p' && !value) return text_field(out, c, "(nil)");
  int unused = letter == 'p' || c.length >= Length::l ? 0
               : c.length == Length::hh               ? 56
               : c.length == Length::h                ? 48
                                                      : 32;
  bool is_signed = letter == 'd' || letter == 'i';
  bool negative = is_signed && (value << unused) >> 63;
  value = ((negative ? -value : value) << unused) >> unused;
  if (char sign = sign_of(c, negative); sign && (is_signed || letter == 'p')) *prefix_end++ = sign;

  char digits[64], *end = digits;
  int base = is_signed || letter == 'u' ? 10 : letter == 'o' ? 8 : (letter | 32) == 'b' ? 2 : 16;
  if (value || c.precision) end = std::to_chars(digits, digits + 64, value, base).ptr;
  if (letter == 'X')
    for (char* digit = digits; digit < end; digit++) *digit -= *digit >= 'a' ? 32 : 0;

  size_t count = end - digits;
  size_t zeros = c.precision > int(count) ? c.precision - count : 0;
  if (c.flags & alternate || letter == 'p') {
    if (base == 8 && !zeros && (value || !count)) zeros = 1;
    if (base != 8 && base != 10 && value) {
      *prefix_end++ = '0';
      *prefix_end++ = letter == 'p' ? 'x' : letter;
    }
  }
  field(out, c, {prefix, prefix_end}, zeros, {digits, count}, c.precision == absent);
}

int decimals_of(const Conversion& c) { return c.precision == absent ? 6 : c.precision; }

bool is_short_fixed(double magnitude, int precision) {
  return magnitude < 0x1p53 && precision >= 0 && precision <= 19;
}

// %f of such a value, exactly, in integer arithmetic.
char* short_fixed(char* at, double magnitude, int precision) {
  using Wide = unsigned __int128;
  u64 bits = std::bit_cast<u64>(magnitude), whole = u64(magnitude), fraction = 0;
  int shift = 1075 - int(bits >> 52);  // the value is mantissa / 2^shift
  if (shift > 0 && shift < 128) {      // anything smaller rounds to zero
    u64 mantissa = (bits & ((1ull << 52) - 1)) | 1ull << 52;
    if (shift < 64) mantissa &= (1ull << shift) - 1;
    Wide scaled = Wide(mantissa) * powers_of_ten[precision];
    Wide half = Wide(1) << (shift - 1);
    fraction = scaled >> shift;
    Wide rest = scaled & (2 * half - 1);
    if (rest > half || (rest == half && (precision ? fraction : whole) & 1)) fraction++;
    if (fraction == powers_of_ten[precision]) {
      fraction = 0;
      whole++;
    }
  }
  at = std::to_chars(at, at + 20, whole).ptr;
  if (!precision) return at;
  *at++ = '.';
  int end = precision;
  for (; end > 1; fraction /= 100) std::memcpy(at + (end -= 2), &digit_pairs[fraction % 100], 2);
  if (end) *at = '0' + fraction;
  return at + precision;
}

void real_by_library(Text& out, const Conversion& c, double value) {
  std::string spec = "%";
  for (int bit = 0; bit < 5; bit++)
    if (c.flags >> bit & 1) spec += "-+ #0"[bit];
  spec += c.length >= Length::ll ? "*.*L" : "*.*";
  spec += c.letter;
  int width = std::max(c.width, 0);
  size_t room = std::max(width, c.precision) + 400;
  char* at = out.room(room);
  out.advance(c.length >= Length::ll
                  ? std::snprintf(at, room, spec.c_str(), width, c.precision, (long double)value)
                  : std::snprintf(at, room, spec.c_str(), width, c.precision, value));
}

void real(Text& out, const Conversion& c, double value) {
  int precision = decimals_of(c);
  double magnitude = std::fabs(value);
  bool common = c.letter == 'f' || c.letter == 'e' || c.letter == 'g';
  if (!common || c.flags & alternate || precision > 19 || !std::isfinite(value))
    return real_by_library(out, c, value);

  char digits[400], *end;
  if (c.letter == 'f' && is_short_fixed(magnitude, precision)) {
    end = short_fixed(digits, magnitude, precision);
  } else {
    using enum std::chars_format;
    auto style = c.letter == 'f' ? fixed : c.letter == 'e' ? scientific : general;
    end = std::to_chars(digits, digits + sizeof digits, magnitude, style, precision).ptr;
  }
  char sign = sign_of(c, std::signbit(value));
  field(out, c, {&sign, sign != 0}, 0, {digits, end}, true);
}

std::string utf8(u32 point) {
  if (point > 0x10ffff || (point >= 0xd800 && point <= 0xdfff)) point = 0xfffd;
  if (point < 0x80) return {char(point)};
  size_t size = point < 0x800 ? 2 : point < 0x10000 ? 3 : 4;
  std::string bytes(size, 0);
  for (size_t i = size; --i; point >>= 6) bytes[i] = char(0x80 | (point & 63));
  bytes[0] = char(0xff00 >> size | point);
  return bytes;
}

u32 string(Text& out, const Conversion& c, WordReader& row) {
  u32 measured = row.read<u32>();
  size_t limit = c.precision == absent ? SIZE_MAX : c.precision;
  if (measured & text_null) {
    text_field(out, c, limit >= 6 ? "(null)" : "");
    return null_string;
  }

  std::string_view text = row.bytes(measured & text_length);
  std::string made;
  if (c.argument == Argument::wide_string) {
    for (size_t at = 0; at + 4 <= text.size(); at += 4) {
      u32 point;
      std::memcpy(&point, &text[at], 4);
      std::string bytes = utf8(point);
      if (made.size() + bytes.size() > limit) break;
      made += bytes;
    }
    text = made;
  }
  if (!(measured & text_cut)) {
    text_field(out, c, text);
    return 0;
  }
  text_field(out, c, std::string(text).append(cut_mark));
  return cut;
}

u32 convert(Text& out, Conversion c, WordReader& row) {
  if (c.width == starred) {
    long width = row.read<int>();
    if (width < 0) c.flags |= left;
    c.width = std::min<long>(std::abs(width), max_width);
  }
  if (c.precision == starred) c.precision = std::max(row.read<int>(), absent);
  c.width = std::min(c.width, max_width);
  c.precision = std::min(c.precision, max_precision);

  if (c.argument == Argument::string || c.argument == Argument::wide_string)
    return string(out, c, row);
  if (c.argument == Argument::none) {
    out.append("%");
    return 0;
  }
  u64 value = c.argument == Argument::int32 ? row.read<u32>() : row.read<u64>();
  if (row.overrun || c.letter == 'n') return 0;
  if (c.argument == Argument::real)
    real(out, c, std::bit_cast<double>(value));
  else if (c.letter != 'c')
    integer(out, c, value);
  else
    text_field(out, c, c.length == Length::l ? utf8(value) : std::string(1, char(value)));
  return 0;
}

// The commonest conversions, %d, %u and %f with no flag or width, go straight into the text.
// Returns false, having taken nothing, for any other.
bool convert_plain(Text& out, const Conversion& c, WordReader& row) {
  size_t words = c.argument == Argument::int32 ? 1 : 2;
  if (c.flags || c.width != absent || row.words.size() < words) return false;
  WordReader rest = row;
  u64 value = words == 1 ? rest.read<u32>() : rest.read<u64>();
  char* start = out.room(40);
  char* at = start;
  if (c.letter == 'f') {
    int precision = decimals_of(c);
    double magnitude = std::fabs(std::bit_cast<double>(value));
    if (!is_short_fixed(magnitude, precision)) return false;
    if (value >> 63) *at++ = '-';
    at = short_fixed(at, magnitude, precision);
  } else if (c.precision != absent || (words == 1 && c.length != Length::none)) {
    return false;
  } else if (c.letter == 'd') {
    at = std::to_chars(at, at + 20, words == 1 ? int(value) : (long long)value).ptr;
  } else if (c.letter == 'u') {
    at = std::to_chars(at, at + 20, value).ptr;
  } else {
    return false;
  }
  out.advance(at - start);
  row = rest;
  return true;
}

}  // namespace

void Text::grow(size_t needed) {
  capacity_ = std::max(needed, 2 * capacity_) + 256;
  auto larger = std::make_unique_for_overwrite<char[]>(capacity_);
  if (size_) std::memcpy(larger.get(), data_.get(), size_);
  data_ = std::move(larger);
}

void Format::parse(std::string_view format, u32 flags) {
  pieces_.clear();
  problems_ = 0;
  if (flags & text_null) {
    format = "(null format)\n";
    problems_ = null_format;
  }
  size_t literal = 0;
  for (size_t at = 0; (at = format.find('%', at)) != format.npos;) {
    Conversion conversion = parse_conversion(format.data(), at, format.size());
    if (conversion.argument == Argument::unknown) {
      problems_ |= bad_conversion;  // and it stays in the literal
    } else if (flags & text_alone && conversion.argument != Argument::none) {
      problems_ |= no_arguments;
    } else {
      pieces_.push_back({format.substr(literal, at - literal), conversion});
      literal = conversion.end;
    }
    at = conversion.end;
  }
  if (literal < format.size()) pieces_.push_back({format.substr(literal), {}});
  if (flags & text_cut) {
    pieces_.push_back({cut_mark, {}});
    pieces_.push_back({"\n", {}});
    problems_ |= cut;
  }
  char last = pieces_.empty() ? 's' : pieces_.back().conversion.letter;
  ending_ = flags & text_cut || format.ends_with('\n')  ? newline
            : last == 's' || last == 'c' || last == 'n' ? either
                                                        : mid_line;
}

void Format::set_unknown() {
  parse("(unknown format)\n", 0);
  problems_ = no_format;
}

u32 Format::render(std::span<const u32> words, Text& out) const {
  WordReader row{words};
  size_t limit = out.size() + call_text_limit;
  u32 problems = problems_;
  for (const Piece& piece : pieces_) {
    out.append(piece.literal);
    const Conversion& c = piece.conversion;
    if (c.argument != Argument::unknown && !convert_plain(out, c, row))
      problems |= convert(out, c, row);
    if (row.overrun || out.size() > limit) {
      out.truncate(std::min(out.size(), limit));
      out.append(cut_mark);
      if (ending_ == newline) out.append("\n");
      return problems | cut;
    }
  }
  return problems;
}

}  // namespace hostcall
