// hostcall._native: what a job needs of the layout, so that Python never restates it.
#include <cxxabi.h>
#include <hostcall/format.h>
#include <hostcall/platform.h>
#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cstring>
#include <memory>

#include "segment.h"

namespace nb = nanobind;
using namespace hostcall;

namespace {

std::string demangle(const std::string& symbol) {
  if (!symbol.starts_with("_Z")) return symbol;  // or a kernel named `f` would be `float`
  std::unique_ptr<char, decltype(&free)> name(
      abi::__cxa_demangle(symbol.c_str(), nullptr, nullptr, nullptr), free);
  return name ? name.get() : symbol;
}

// The `words` and `count` of __hostcall_printf_known, if it can serve this format.
std::optional<std::pair<u32, int>> known_format(nb::bytes format) {
  ArgumentOffsets offsets;
  u32 words = 0;
  bool known = format.size() <= max_text_bytes;
  auto take = [&](u32 bytes) {
    u32 word = offsets.next(bytes) / 4;
    known &= offsets.used <= 32 * 4;
    if (known) words |= (bytes == 8 ? 3u : 1u) << word;
  };
  for_each_conversion(format.c_str(), format.size(), [&](const Conversion& c) {
    if (c.width == starred) take(4);
    if (c.precision == starred) take(4);
    if (c.argument != Argument::none) take(c.argument == Argument::int32 ? 4 : 8);
    known &= c.argument != Argument::string && c.argument != Argument::wide_string;
  });
  if (!known) return std::nullopt;
  return std::pair{words, offsets.count};
}

template <class T>
std::unique_ptr<T> copy_of(nb::bytes image) {
  if (image.size() != sizeof(T)) throw std::length_error("not an image of the context");
  auto copy = std::make_unique<T>();
  std::memcpy(static_cast<void*>(copy.get()), image.c_str(), sizeof(T));
  return copy;
}

// Publishes the heads and drop counts of an idle device. Returns its count of failures.
u64 settle(JobSegment& segment, nb::bytes image) {
  auto progress = copy_of<Progress>(image);
  for (u32 id = 0; id < note_ring; id++) {
    const Ring& ring = progress->rings[id];
    RingWords& words = segment.header().rings[id];
    store(&words.settled_head, ring.head & latch ? ring.cut : ring.head);
    store(&words.settled_dropped, ring.dropped);  // second: it must not be placed at an older head
  }
  return progress->failures;
}

std::vector<std::tuple<u32, u32, u64>> tallies(nb::bytes image) {
  std::vector<std::tuple<u32, u32, u64>> found;
  auto context = copy_of<Context>(image);
  for (const Tally& tally : context->tallies)
    if (tally.key) found.emplace_back(u16(tally.key >> 32), u32(tally.key), tally.count);
  return found;
}

// Grows with whatever the daemon stores.
u64 progress(JobSegment& segment) {
  u64 sum = 0;
  for (RingWords& ring : segment.header().rings) sum += load(&ring.tail);
  return sum;
}

// Whether the daemon has stored all that was settled, or all that a dead context left.
bool stored(JobSegment& segment) {
  Header& header = segment.header();
  if (load(&header.rings[note_ring].tail) < header.rings[note_ring].settled_head) return false;
  if (header.state == JobState::context_dead)
    return __atomic_load_n(&header.swept, __ATOMIC_ACQUIRE);
  for (RingWords& ring : header.rings)
    if (load(&ring.tail) < ring.settled_head || load(&ring.counted) < ring.settled_dropped)
      return false;
  return true;
}

template <JobState state>
void enter(JobSegment& segment) {
  JobState value = state;
  __atomic_store(&segment.header().state, &value, __ATOMIC_RELEASE);
}

template <u64 RingWords::* word>
u64 ring_word(JobSegment& segment, u32 ring) {
  if (ring >= ring_count) throw std::out_of_range("no such ring");
  return load(&(segment.header().rings[ring].*word));
}

}  // namespace

NB_MODULE(_native, m) {
  m.attr("LAYOUT_VERSION") = layout_version;
  m.attr("CONTEXT_BYTES") = sizeof(Context);
  m.attr("PROGRESS_BYTES") = sizeof(Progress);
  m.attr("UNIT_BYTES") = sizeof(Unit);
  m.attr("MIN_SHIFT") = min_shift;
  m.attr("MAX_SHIFT") = max_shift;
  m.attr("PRINT_RING") = u32(print_ring);
  m.attr("HEAP_RING") = u32(heap_ring);
  m.attr("FAILURE_RING") = u32(failure_ring);
  m.attr("NOTE_RING") = u32(note_ring);

  m.def("demangle", demangle);
  m.def("known_format", known_format);
  m.def("tallies", tallies);
  // Python builds that target old C libraries lack os.pidfd_open.
  m.def("own_pidfd", [] {
    long descriptor = syscall(SYS_pidfd_open, getpid(), 0);
    if (descriptor >= 0) return descriptor;
    PyErr_SetFromErrno(PyExc_OSError);
    throw nb::python_error();
  });

  nb::class_<JobSegment>(m, "Segment")
      .def(nb::init<int, u32>())
      .def_prop_ro("address", [](JobSegment& s) { return reinterpret_cast<u64>(&s.header()); })
      .def_prop_ro("size", &JobSegment::bytes)
      .def("context",
           [](JobSegment& s, u64 address, u64 patience, bool drop_prints) {
             std::string image = s.context(address, patience, drop_prints);
             return nb::bytes(image.data(), image.size());
           })
      .def("write_note",
           [](JobSegment& s, nb::bytes note) { return s.write_note({note.c_str(), note.size()}); })
      .def("settle", settle)
      .def("progress", progress)
      .def("stored", stored)
      .def("head", ring_word<&RingWords::settled_head>)
      .def("dropped", ring_word<&RingWords::settled_dropped>)
      .def("sequence", ring_word<&RingWords::sequence>)
      .def("set_context_dead", enter<JobState::context_dead>)
      .def("set_closed", enter<JobState::closed>)
      .def("unmap", &JobSegment::unmap);
}
