// The echo of a job in this process. Python writes its text, to whatever sys.stdout is.
#include <nanobind/nanobind.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/shared_ptr.h>

#include "echo.h"
#include "segment.h"

namespace nb = nanobind;

namespace hostcall {
namespace {

// With a thread that follows the ring. That takes no GIL, which the program may be holding.
std::shared_ptr<Echo> start_echo(int descriptor, u32 shift, u64 patience) {
  auto segment = std::make_unique<JobSegment>(descriptor, shift);
  auto echo = std::make_shared<Echo>(segment->header(), shift, std::chrono::nanoseconds(patience));
  start_reader("hostcall-echo", std::move(segment), [echo](const JobSegment&) { echo->follow(); });
  return echo;
}

// None once it has stopped, and all is shown.
std::optional<nb::bytes> next_text(Echo& echo) {
  std::string text;
  {
    nb::gil_scoped_release without_gil;
    if (!echo.await_batch() || !echo.show_batch([&](std::string_view part) { text += part; }))
      return std::nullopt;
  }
  return nb::bytes(text.data(), text.size());
}

}  // namespace

void bind_echo(nb::module_& m) {
  using Released = nb::call_guard<nb::gil_scoped_release>;
  m.def("is_plain", [](nb::bytes text) { return is_plain({text.c_str(), text.size()}); });
  nb::class_<Echo>(m, "Echo")
      .def(nb::new_(&start_echo))
      .def("set_format",
           [](Echo& e, u32 site, nb::bytes f) { e.formats.set(site, {f.c_str(), f.size()}); })
      .def("catch_up", &Echo::catch_up, Released())
      .def("next_text", next_text)
      .def("problems", &Echo::problems)
      .def("left_out", &Echo::left_out)
      .def("stop", &Echo::stop, Released());
}

}  // namespace hostcall
