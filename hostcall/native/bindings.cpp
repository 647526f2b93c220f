// hostcall._native: what a job needs of the layout, so that Python never restates it.
#include <hostcall/format.h>
#include <hostcall/platform.h>
#include <nanobind/nanobind.h>
#include <nanobind/stl/function.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cstring>
#include <memory>

#include "activity.h"
#include "agent.h"
#include "demangle.h"
#include "failure_reader.h"
#include "hang_watch.h"
#include "segment.h"

namespace nb = nanobind;
using namespace hostcall;

namespace hostcall {
void bind_calls(nb::module_& m);
void bind_cuda(nb::module_& m);
void bind_echo(nb::module_& m);
void bind_layouts(nb::module_& m);
}  // namespace hostcall

namespace {

// The `words` and `count` of __hostcall_printf_known, if it can serve this format.
std::optional<std::pair<u32, int>> known_format(nb::bytes format) {
  ArgumentOffsets offsets;
  u32 words = 0;
  bool known = format.size() <= max_format_bytes;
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

// The start of the context.
struct Tallied : Progress {
  alignas(128) Tally tallies[tally_slots];
};

// Publishes the heads and drop counts of an idle device, and returns its count of failures. Does
// nothing if a writer is waiting for room, since the head may then be a position that is given up.
std::optional<u64> settle(JobSegment& segment, nb::bytes image) {
  auto progress = copy_of<Progress>(image);
  for (const Ring& ring : progress->rings)
    if (ring.head & latch
            ? ring.cut + ring.abandoned != ring.closed_at || ring.cut > (ring.limit & ~latch)
            : ring.head > (ring.limit & ~latch))
      return std::nullopt;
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
  auto context = copy_of<Tallied>(image);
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

template <u64 RingWords::* word>
u64 ring_word(JobSegment& segment, u32 ring) {
  if (ring >= ring_count) throw std::out_of_range("no such ring");
  return load(&(segment.header().rings[ring].*word));
}

std::string to_string(nb::bytes data) { return {data.c_str(), data.size()}; }
nb::bytes to_bytes(const std::string& data) { return nb::bytes(data.data(), data.size()); }

void bind_heap(nb::module_& m) {
  m.attr("PAGE_BYTES") = page_bytes;
  m.attr("GROUP_BYTES") = group_bytes;
  m.attr("MAX_GROUPS") = max_groups;
  m.attr("CHOSEN_HEAP_OFFSET") = offset_in_context(&Context::chosen_heap);
  m.attr("KEPT_OFFSET") = offset_in_context(&Context::heaps);

  nb::class_<Range>(m, "Range")
      .def_prop_ro("address", &Range::address)
      .def_prop_ro("backed_bytes", &Range::backed_bytes);
  m.def("reserve_on_cpu", reserve_on_cpu);
  // For a GPU of another process.
  m.def("backed_by", [](u64 address, Range::Back back) { return Range(address, std::move(back)); });
  m.def("adopt_from_cuda", [](u64 context, u64 address, nb::bytes properties, nb::bytes access,
                              size_t accessors) {
    return adopt_from_cuda(context, address, to_string(properties), to_string(access), accessors);
  });
  nb::class_<HeapMemory>(m, "HeapMemory")
      .def(nb::init<std::shared_ptr<Range>, std::shared_ptr<Range>, u32>())
      .def_static("bits_bytes", &HeapMemory::bits_bytes)
      .def("grow", &HeapMemory::grow, nb::call_guard<nb::gil_scoped_release>())
      .def_prop_ro("table_bytes", &HeapMemory::table_bytes)
      .def_prop_ro("backed_bytes", &HeapMemory::backed_bytes)
      .def("image",
           [](HeapMemory& h, u64 tables, u64 limit, bool guards, bool has_reserve) {
             return to_bytes(h.image(tables, limit, guards, has_reserve));
           })
      .def("overruns", [](HeapMemory& h, u64 tables, std::function<nb::bytes(u64, u64)> read) {
        return h.overruns(tables,
                          [&](u64 address, u64 size) { return to_string(read(address, size)); });
      });
  nb::class_<Overrun>(m, "Overrun")
      .def_ro("site", &Overrun::site)
      .def_ro("blocks", &Overrun::blocks)
      .def_ro("address", &Overrun::address)
      .def_ro("size", &Overrun::size)
      .def_ro("offset", &Overrun::offset);
  nb::class_<Agent>(m, "Agent")
      .def(
          "__init__",
          [](Agent* self, JobSegment& segment, std::shared_ptr<HeapMemory> heap) {
            new (self) Agent(segment.header(), std::move(heap));
          },
          nb::keep_alive<1, 2>())
      .def("stop", &Agent::stop, nb::call_guard<nb::gil_scoped_release>());
}

// The callbacks are addresses of C functions, which a thread can drop without taking the GIL.
void bind_hang_watch(nb::module_& m) {
  nb::class_<HangWatch>(m, "HangWatch")
      .def("__init__", [](HangWatch* self, int segment, u32 shift, double seconds, int process,
                          u64 context, u64 wait, u64 explain, nb::bytes command) {
        auto function = [](u64 address) { return reinterpret_cast<void (*)()>(address); };
        new (self) HangWatch(segment, shift,
                             {seconds, process, context ? cuda_wait(context) : function(wait),
                              function(explain), to_string(command)});
      });
}

}  // namespace

NB_MODULE(_native, m) {
  // Devices live as long as the process, with threads that keep them from being collected.
  nb::set_leak_warnings(false);
  bind_heap(m);
  bind_calls(m);
  bind_cuda(m);
  bind_echo(m);
  bind_hang_watch(m);
  bind_layouts(m);
  m.attr("LAYOUT_VERSION") = layout_version;
  m.attr("CONTEXT_BYTES") = sizeof(Context);
  m.attr("PROGRESS_BYTES") = sizeof(Progress);
  m.attr("TALLIED_BYTES") = sizeof(Tallied);
  m.attr("UNIT_BYTES") = sizeof(Unit);
  m.def("segment_bytes", segment_bytes);
  m.attr("MIN_SHIFT") = min_shift;
  m.attr("MAX_SHIFT") = max_shift;
  m.attr("PRINT_RING") = u32(print_ring);
  m.attr("HEAP_RING") = u32(heap_ring);
  m.attr("FAILURE_RING") = u32(failure_ring);
  m.attr("NOTE_RING") = u32(note_ring);

  m.def("demangle", demangle);
  m.def("known_format", known_format);
  m.def("tallies", tallies);
  m.def("has_fatal_failure", [](JobSegment& s) {
    u64 read = 0;
    return FailureReader(s.header(), s.shift(), read).finds_fatal_failure();
  });
  // Python builds that target old C libraries lack os.pidfd_open.
  m.def("pidfd", [](int pid) {
    constexpr long pidfd_open = 434;  // on x86-64 and Arm alike. glibc 2.28 has no name for it.
    long descriptor = syscall(pidfd_open, pid, 0);
    if (descriptor >= 0) return descriptor;
    PyErr_SetFromErrno(PyExc_OSError);
    throw nb::python_error();
  });

  nb::class_<JobSegment>(m, "Segment")
      .def(nb::init<int, u32>())
      .def_prop_ro("address", [](JobSegment& s) { return reinterpret_cast<u64>(&s.header()); })
      .def_prop_ro("size", &JobSegment::bytes)
      .def("context",
           [](JobSegment& s, u64 address, u64 patience, bool drop_prints, bool echoes) {
             return to_bytes(s.context(address, patience, drop_prints, echoes));
           })
      .def("write_note",
           [](JobSegment& s, nb::bytes note) { return s.write_note({note.c_str(), note.size()}); })
      .def("settle", settle)
      .def("progress", progress)
      .def("stored", stored)
      .def("head", ring_word<&RingWords::settled_head>)
      .def("dropped", ring_word<&RingWords::settled_dropped>)
      .def("discarded", ring_word<&RingWords::discarded>)
      .def("activity",
           [](JobSegment& s, u32 ring) {
             return activity(s.header(), s.shift(), RingId(ring % ring_count));
           })
      .def("unstored", &JobSegment::unstored)
      .def_prop_ro("site_limit", [](JobSegment& s) { return s.header().limits.sites; })
      .def("set_context_dead", [](JobSegment& s) { s.set_state(JobState::context_dead); })
      .def("set_idle", [](JobSegment& s, bool is) { store_host(&s.header().is_idle, is); })
      .def("set_closed", [](JobSegment& s) { s.set_state(JobState::closed); })
      .def("unmap", &JobSegment::unmap);
}
