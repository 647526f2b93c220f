// printf: copies a call's arguments into a frame. The daemon makes the text, when someone reads.
#pragma once

#include "format.h"
#include "frame.h"

namespace hostcall {

// The Text word of a string: its length in bytes up to `wanted` elements, cut at `room` bytes.
template <class Char>
HOSTCALL_INLINE u32 measure_text(const Char* text, u32 wanted, u32 room) {
  if (!text) return text_null;
  u32 count = 0;
  for (; count < wanted && text[count]; count++)
    if (count == room / sizeof(Char)) return count * sizeof(Char) | text_cut;
  return count * sizeof(Char);
}

// Word `index` of a Text word followed by its bytes. Reads nothing past the string.
HOSTCALL_INLINE u32 text_word(u32 measured, const char* bytes, u32 index) {
  if (index == 0) return measured;
  u32 word = 0;
  for (u32 i = 0, at = (index - 1) * 4; i < 4; i++, at++)
    if (at < (measured & text_length)) word |= u32(u8(bytes[at])) << 8 * i;
  return word;
}

HOSTCALL_INLINE u32 text_words(u32 measured) { return 1 + ((measured & text_length) + 3) / 4; }

// One lane's row. With a width of zero it only counts. It never writes past its width and always
// fills it, even if another thread changes a string between the count and the copy.
struct Row {
  Frame frame;
  u32 index, stride, width;
  u32 words = 0, first = 0, second = 0;

  HOSTCALL_INLINE void push(u32 word) {
    if (words % unit_words == unit_words - 1 && words < width * unit_words)
      frame.put(index + words / unit_words * stride, first, second, word);
    first = second;
    second = word;
    words++;
  }

  HOSTCALL_INLINE void push_text(u32 measured, const char* bytes) {
    if (!width)
      words += text_words(measured);
    else
      for (u32 i = 0; i < text_words(measured); i++) push(text_word(measured, bytes, i));
  }

  HOSTCALL_INLINE void fill() {
    while (words < width * unit_words) push(0);
  }
};

// Pushes the arguments that the format names, in at most `room` words. Returns their number.
HOSTCALL_INLINE int pack_row(Row& row, const char* format, u32 size, const char* arguments,
                             u32 room, u32 string_bytes) {
  ArgumentOffsets offsets;
  auto copy_int = [&] {
    int value = *reinterpret_cast<const int*>(arguments + offsets.next(4));
    row.push(value);
    return value;
  };
  for_each_conversion(format, size, [&](const Conversion& c) {
    if (c.width == starred) copy_int();
    int precision = c.precision == starred ? copy_int() : c.precision;
    if (c.argument == Argument::none) return;
    if (c.argument == Argument::int32) return void(copy_int());
    u64 value = *reinterpret_cast<const u64*>(arguments + offsets.next(8));
    if (c.argument == Argument::int64 || c.argument == Argument::real) {
      row.push(u32(value));
      row.push(u32(value >> 32));
      return;
    }

    // A long string must not push out later arguments, which need a word for each character at
    // most.
    u32 taken = row.words + 1 + (size - c.end);
    u32 bytes = taken < room ? (room - taken) * 4 : 0;
    if (bytes > string_bytes) bytes = string_bytes;
    u32 wanted = precision < 0 ? ~0u : precision;  // with a precision it may have no terminator
    auto* text = reinterpret_cast<const char*>(value);
    row.push_text(c.argument == Argument::string
                      ? measure_text(text, wanted, bytes)
                      : measure_text(reinterpret_cast<const u32*>(text), wanted, bytes),
                  text);
  });
  return offsets.count;
}

// Writes a frame that carries its own format, with `failure` before it if there is one. The lanes
// of the group have the same site and format. Returns what CUDA's printf would.
HOSTCALL_OUTLINE int write_message(Ring& ring, Group group, u32 site, const char* format,
                                   const char* arguments, const Failure* failure) {
  // printf("100% done") has a conversion, and a null pointer where its arguments would be.
  u32 measured = measure_text(format, ~0u, max_format_bytes) | (arguments ? 0 : text_alone);
  u32 parsed = arguments ? measured & text_length : 0;
  u32 format_at = head_units + (failure != nullptr);
  u32 rows_at = format_at + units_for(text_words(measured));
  u32 room = ring.frame_units - rows_at;

  // Twice over the same code, to count and then to copy: a second copy would double its size.
  Row row{};
  HOSTCALL_ROLLED
  for (;;) {
    int count = pack_row(row, format, parsed, arguments, room * unit_words, ring.string_bytes);
    if (row.width) {
      row.fill();
      return count;
    }

    u32 width = group.largest(units_for(row.words));
    if (width > room) width = room;
    if (width * group.size() > room) group = group.sharing(group.rank() / (room / width));
    Frame frame = open_frame(ring, group, failure ? FrameKind::failure : FrameKind::print, site,
                             rows_at + width * group.size(), group.lanes);
    if (!frame) return count;
    if (failure && group.rank() == 0)
      frame.put(head_units, failure->cause, failure->count_low, failure->count_high);
    for (u32 unit = group.rank(); unit < rows_at - format_at; unit += group.size()) {
      u32 word = unit * unit_words;
      frame.put(format_at + unit, text_word(measured, format, word),
                text_word(measured, format, word + 1), text_word(measured, format, word + 2));
    }
    if (!width) return format ? count : -1;
    row = {frame, rows_at + group.rank(), group.size(), width};
  }
}

HOSTCALL_INLINE int print(Context& context, u32 site, const char* format, const char* arguments) {
  Group group = group_by(site).sharing(reinterpret_cast<u64>(format));
  return write_message(context.rings[print_ring], group, site, format, arguments, nullptr);
}

// The arguments of a call whose format the PTX pass has read: a literal with no strings.
struct KnownArguments {
  const u32* buffer;
  u32 words;  // a bit for each word of the buffer that holds an argument rather than padding

  HOSTCALL_INLINE u32 next() {
    u32 word = load_if(words, buffer + lowest_bit(words | 1u << 31));
    words &= words - 1;
    return word;
  }
};

// `claimed` is what `print_alone` has left, or else is `refused`.
HOSTCALL_INLINE void print_known(Ring& ring, u32 site, KnownArguments row, Room claimed) {
  Group group = group_by(claimed.at == refused ? site : max_sites + lane());
  u32 units = head_units + units_for(count_bits(row.words)) * group.size();
  u32 a = row.next(), b = row.next(), c = row.next();  // loaded while the reservation is under way
  Room room = claimed.at == refused ? reserve_together(ring, group, units, group.lanes)
                                    : await_room(ring, claimed, units, 1);
  Frame frame = begin_frame(ring, group, room, FrameKind::print_known, site, units, group.lanes);
  if (!frame) return;
  HOSTCALL_ROLLED
  for (u32 index = head_units + group.rank(); index < units; index += group.size()) {
    frame.put(index, a, b, c);
    if (!row.words) break;
    a = row.next(), b = row.next(), c = row.next();
  }
}

// The same for a lone lane, whose time goes into instructions. With no branch, all that needs no
// position is done while that is being claimed. False if the frame has to wait or to wrap around.
HOSTCALL_INLINE bool print_alone(Ring& ring, u32 lanes, u32 site, KnownArguments row,
                                 Room& claimed) {
  u32 units = head_units + units_for(count_bits(row.words));
  Unit* unit = ring.units;
  u32 shift = ring.shift;
  Claim claim = claim_position(ring, units);
  u32 a = row.next(), b = row.next(), c = row.next();
  FrameHead head = head_of(FrameKind::print_known, site, units, lanes, claim.dropped);
  u32 index = u32(claim.at) & ((1u << shift) - 1), tag = lap_tag(claim.at, shift);
  bool fits = claim.fits(units) & (index + units <= 1u << shift);
  unit += index;
  store_unit_if(fits, unit, head.label, head.lanes, head.dropped, tag | frame_start);
  store_unit_if(fits, unit + 1, head.block_x, head.block_yz, head.warp, tag);
  store_unit_if(fits, unit + 2, head.time_low, head.time_high, head.launch, tag);
  store_unit_if(fits & (units > head_units), unit += head_units, a, b, c, tag);
  HOSTCALL_ROLLED
  while (fits && row.words) {
    a = row.next(), b = row.next(), c = row.next();
    store_unit(++unit, a, b, c, tag);
  }
  claimed = claim;
  return fits;
}

}  // namespace hostcall
