// The echo of a job in this process. Python writes its text, to whatever sys.stdout is.
#include <nanobind/nanobind.h>
#include <nanobind/stl/map.h>
#include <pthread.h>
#include <signal.h>
#include <sys/mman.h>

#include <thread>

#include "echo.h"
#include "segment.h"

namespace nb = nanobind;

namespace hostcall {
namespace {

// With a thread that follows the ring. That takes no GIL, which the program may be holding.
struct FollowedEcho {
  FollowedEcho(int descriptor, u32 shift, u64 patience) {
    // A mapping of its own, since the job may let go of the segment at any time.
    auto segment = std::make_shared<JobSegment>(descriptor, shift);
    madvise(&segment->header(), segment->bytes(), MADV_DONTFORK);
    echo = std::make_shared<Echo>(segment->header(), shift, std::chrono::nanoseconds(patience));
    std::thread([segment, echo = echo] {
      sigset_t all;  // the program's signals are for its own threads
      sigfillset(&all);
      pthread_sigmask(SIG_SETMASK, &all, nullptr);
      pthread_setname_np(pthread_self(), "hostcall-echo");
      echo->follow();
    }).detach();
  }

  std::shared_ptr<Echo> echo;
};

// None once it has stopped, and all is shown.
nb::object next_text(FollowedEcho& followed) {
  std::string text;
  bool has_batch;
  {
    nb::gil_scoped_release without_gil;
    has_batch = followed.echo->await_batch() &&
                followed.echo->show_batch([&](std::string_view part) { text += part; });
  }
  return has_batch ? nb::object(nb::bytes(text.data(), text.size())) : nb::none();
}

}  // namespace

void bind_echo(nb::module_& m) {
  using Released = nb::call_guard<nb::gil_scoped_release>;
  m.def("is_plain", [](nb::bytes text) { return is_plain({text.c_str(), text.size()}); });
  nb::class_<FollowedEcho>(m, "Echo")
      .def(nb::init<int, u32, u64>())
      .def("set_format",
           [](FollowedEcho& e, u32 site, nb::bytes format) {
             e.echo->formats.set(site, {format.c_str(), format.size()});
           })
      .def(
          "catch_up", [](FollowedEcho& e) { return e.echo->catch_up(); }, Released())
      .def("next_text", next_text)
      .def("problems", [](FollowedEcho& e) { return e.echo->problems(); })
      .def("left_out", [](FollowedEcho& e) { return e.echo->left_out(); })
      .def("stop", [](FollowedEcho& e) { e.echo->stop(); }, Released());
}

}  // namespace hostcall
