// The segment: the memory that a job, its device and the daemon share. This header is the protocol.
//
//   header | print ring | heap ring | failure ring | note ring | calls and markers
//
// Every word has one writer, named beside it. No side uses an atomic read-modify-write here,
// because those do not cross PCIe.
#pragma once

#ifdef __CUDACC__
#define HOSTCALL_INLINE __device__ __forceinline__
#define HOSTCALL_OUTLINE static __device__ __noinline__
#define HOSTCALL_ROLLED _Pragma("unroll 1")  // before a loop that would grow every module
#else
#define HOSTCALL_INLINE inline
#define HOSTCALL_OUTLINE inline
#define HOSTCALL_ROLLED
#endif

namespace hostcall {

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;

// Two words that one instruction can move.
struct alignas(16) WordPair {
  u64 first, second;
};

// Raise this, and PROTOCOL in hostcall/wire, if a word of the header, the rings or the context
// moves or changes its meaning. Spool files and programs that `hostcall nvcc` has built carry it.
// Frames are stored as they are, so a change to them also needs a new store format.
constexpr u32 layout_version = 1;

// ---- Units

// A ring is an array of units, and a position counts units since the job began. A unit is
// written by one 16-byte store, so whoever sees its tag sees its words. A frame is complete when
// all its units carry the tag of their lap, which spares the writer a system fence.
struct alignas(16) Unit {
  u32 words[3];
  u32 tag;
};
constexpr u32 unit_words = 3;
constexpr u32 unit_payload = unit_words * sizeof(u32);
constexpr u32 frame_start = 1;  // in the tag of a frame's first unit

// Never zero, so that fresh memory does not look written.
HOSTCALL_INLINE u32 lap_tag(u64 position, u32 shift) { return u32(position >> shift) << 2 | 2; }
HOSTCALL_INLINE u32 units_for(u32 words) { return (words + unit_words - 1) / unit_words; }

// ---- Frames

// A frame is what the lanes of one warp say at one site: a head, a part that the lanes share, and
// one row for each lane. Rows are equally wide and stored by column (the first unit of every row,
// then the second), so that a warp's stores coalesce.
//
// To add a kind of record that kernels write, give it a FrameKind here (3 bits hold 8), and then:
//   write it    with `open_frame` of frame.h, from entry points in runtime.cu and cpu/runtime.cpp
//   call it     declare it in hc/services.h and cpu/sites.h, and add it to SERVICES in
//               hostcall/instrument/redirect.py, to request_layout.h and to `serve` in runtime.cu
//   accept it   in the switch over kinds in hostcall/native/reading/ring_reader.cpp
//   read it     where its ring's log is read: output.cpp (print) and ledger.cpp (heap) in
//               service/hostcall_service/native, or store/failures.py beside that
// Then raise PROTOCOL in hostcall/wire and `store_format` in the daemon's log.h, which must still
// read the earlier formats. What the job's host code tells the daemon needs no new kind: it is a
// note.
enum class FrameKind : u32 {
  print,        // shared: Text and the format. Row: the arguments.
  print_known,  // the format is in the site table. Row: the arguments.
  malloc,       // row: Block
  free,         // row: Block, with no size
  failure,      // shared: Failure, and then as `print` unless the frame has no lanes
  note,         // shared: a byte count, then a message of hostcall/wire/jobs/notes.py
  series,       // shared: Series. It is never stored.
};

// The first three units of every frame: what it is, and who wrote it when.
struct FrameHead {
  u32 label;     // units, 13 bits | kind, 3 bits | site, 16 bits
  u32 lanes;     // which lanes have a row
  u32 dropped;   // the low bits of the ring's count of dropped records
  u32 block_x;   //
  u32 block_yz;  // 16 bits each
  u32 warp;      // linear index of lane 0's thread | blockDim.x - 1 | blockDim.y - 1, 10 bits each
  u32 time_low;  // the device's clock, in nanoseconds
  u32 time_high;
  u32 launch;

  HOSTCALL_INLINE u32 units() const { return label & 0x1fff; }
  HOSTCALL_INLINE FrameKind kind() const { return FrameKind(label >> 13 & 7); }
  HOSTCALL_INLINE u32 site() const { return label >> 16; }
  HOSTCALL_INLINE u64 time() const { return u64(time_high) << 32 | time_low; }
};
constexpr u32 head_units = 3;
constexpr u32 max_sites = 1 << 16;

HOSTCALL_INLINE u32 frame_label(u32 units, FrameKind kind, u32 site) {
  return units | u32(kind) << 13 | site << 16;
}

// A quarter of the ring, and at most 64 KiB.
HOSTCALL_INLINE u32 max_frame_units(u32 shift) { return shift < 14 ? 1u << (shift - 2) : 4096; }

// Arguments take one word or two, with no padding. A format or a string is one Text word, which
// holds its length in bytes and these flags, and then its bytes, padded to a word.
constexpr u32 text_null = 1u << 31;
constexpr u32 text_cut = 1u << 30;
constexpr u32 text_alone = 1u << 29;  // a format that came with no arguments
constexpr u32 text_length = text_alone - 1;
constexpr u32 max_format_bytes = 4096;

// A heap block or a span, in one unit. 48 bits of address are not enough under five-level paging,
// and no block has 2^40 bytes.
struct Block {
  u32 address_low;
  u32 high;  // address, 24 bits | size, 8 bits
  u32 size_low;

  HOSTCALL_INLINE u64 address() const { return u64(high & 0xffffff) << 32 | address_low; }
  HOSTCALL_INLINE u64 size() const { return u64(high >> 24) << 32 | size_low; }
};

HOSTCALL_INLINE Block make_block(u64 address, u64 size) {
  return {u32(address), u32(address >> 32) | u32(size >> 32) << 24, u32(size)};
}

// Mallocs or frees of equal blocks at equal steps, which spares the bus most of a frame. It takes
// the room of the frame that it stands for, of which it writes only the head and this. The daemon
// stores that frame.
struct Series {
  u32 address_low;
  u32 high;   // address, 24 bits | FrameKind, 8 bits
  u32 sizes;  // of a block, 16 bits | of a step, 16 bits

  HOSTCALL_INLINE FrameKind kind() const { return FrameKind(high >> 24); }
  HOSTCALL_INLINE Block block(u32 rank) const {
    return make_block((u64(high & 0xffffff) << 32 | address_low) + rank * (sizes >> 16),
                      u16(sizes));
  }
};
constexpr u32 series_units = head_units + 1;

// The room of a heap frame, so that a series fills one 64-byte line of the host's cache, and not
// parts of two. Units after the rows are not written, and are stored as zeros.
HOSTCALL_INLINE u32 aligned_units(u32 rows) { return (head_units + rows + 3) & ~3u; }

enum class FailureKind : u32 {
  assertion,
  out_of_memory,
  double_free,
  invalid_free,
  check,
  bounds,
  call_failed,
  marker,  // no failure: the name of the warp marker whose hash is in place of the line
  heap_overrun
};

// In the cause of an assert that has a second message at one site and line, as an abort function's
// has. The line then has 16 bits, and the 7 above those tell such messages apart.
constexpr u32 other_message = 1u << 31;

// What a failure frame has before its message.
struct Failure {
  u32 cause;      // kind, 8 bits | source line, or zero for the site's own; see `other_message`
  u32 count_low;  // threads that have failed so far, for this cause at this site
  u32 count_high;
};

// ---- The segment

enum RingId : u32 { print_ring, heap_ring, failure_ring, note_ring, ring_count };

// The positions and counts that the sides of one ring tell each other.
struct RingWords {
  // The daemon's. All before `tail` is stored, and may be overwritten.
  alignas(128) u64 tail;
  u64 counted;    // dropped records that the store knows of
  u64 sequence;   // records stored or lost, which a reader's cursor will reach
  u64 discarded;  // records that the store had no room for

  // The job's, written when the device is idle: no frame may follow to carry the last count.
  alignas(128) u64 settled_head;
  u64 settled_dropped;

  // The device's. Set before the first drop, so that a kill cannot hide that there were drops.
  alignas(128) u64 overflowed;
};

// A place in the print ring, and the counts of records before it.
struct Skip {
  u64 position, records, dropped;
};

// A job that echoes reads the print ring too, and gives its device `ring` in place of the daemon's
// words. The job writes that `tail`, which is the lower of its own and the daemon's. If the daemon
// stays away from a full ring, the job *skips* it: it raises the tail past what is not stored.
struct EchoWords {
  RingWords ring;

  // The job's. It fills in the slot and then raises the count, before it raises the tail.
  alignas(128) u64 skip_count;
  Skip skips[2];  // the last is at `skip_count % 2`
};

// A call from the device that waits for the job's answer.
struct Port {
  alignas(128) Unit request;  // the device's; the tag is the call's ticket
  alignas(128) u64 answer;    // the job's: ticket << 32 | result
};

enum class JobState : u32 {
  attached,
  context_dead,  // no unfinished frame will ever be finished
  closed,        // the settled words are final
};

// What the daemon's configuration allows a job.
struct JobLimits {
  u32 frame_bytes;  // from 16 KiB, which any format fits in, to 64 KiB
  u32 string_bytes;
  u32 sites;
};

// The start of the segment.
struct Header {
  // The daemon's. The version is first in every layout.
  u32 version;
  u32 swept;  // all that a dead context left is stored
  JobLimits limits;

  // The job's.
  alignas(128) JobState state;
  u32 is_idle;        // all its kernels are known to have ended well, so a kill hides nothing
  u64 heap_reserved;  // bytes

  RingWords rings[ring_count];

  // Asks for a heap of at least and at most so many groups. The result is how many it has.
  Port heap_port;

  EchoWords echo;
};
constexpr u64 header_bytes = 4096;

// Rings hold 2^shift units. The job chooses `shift` for the print and heap rings.
constexpr u32 min_shift = 12, max_shift = 26;

HOSTCALL_INLINE u32 ring_shift(u32 ring, u32 shift) {
  return ring == failure_ring ? 16 : ring == note_ring ? 18 : shift;
}

HOSTCALL_INLINE u64 ring_offset(u32 ring, u32 shift) {
  u64 offset = header_bytes;
  for (u32 before = 0; before < ring; before++) offset += sizeof(Unit) << ring_shift(before, shift);
  return offset;
}

// ---- Calls and warp markers

constexpr u32 call_ports = 1024, max_arguments = 8, marker_slots = 1 << 16;

// A warp's call of a host function. Each unit's tag is the call's ticket.
struct CallPort {
  // The device's.
  alignas(128) Unit head[2];  // the name's hash, lanes | posted << 8; the signature, the site
  Unit caller;                // as a marker, for `where`
  Unit arguments[max_arguments * 32];  // by argument, then by lane

  alignas(128) Unit answers[32];  // the job's: 64 bits and a status
};

// The end of the segment: the ports of host functions, and the warp markers.
struct Calls {
  u32 tickets[call_ports];     // the device's: of each port's last call, close together for polling
  alignas(128) u64 heartbeat;  // the job's
  CallPort ports[call_ports];

  // The device's, one for each place that a warp can run in. Zero, or: site | warp in the block <<
  // 16 | hash of the name << 21; the value; the block; and as the tag, the time.
  Unit markers[marker_slots];
};

HOSTCALL_INLINE u64 calls_offset(u32 shift) { return ring_offset(ring_count, shift); }
HOSTCALL_INLINE u64 segment_bytes(u32 shift) {
  return (calls_offset(shift) + sizeof(Calls) + 65535) & ~65535ull;
}

static_assert(sizeof(Unit) == 16);
static_assert(sizeof(FrameHead) == head_units * unit_payload);
static_assert(sizeof(Block) == unit_payload && sizeof(Failure) == unit_payload);
static_assert(sizeof(RingWords) == 384);
static_assert(sizeof(Header) ==
              256 + ring_count * sizeof(RingWords) + sizeof(Port) + sizeof(EchoWords));
static_assert(sizeof(Header) <= header_bytes);

}  // namespace hostcall
