#include <nanobind/nanobind.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/variant.h>

#include "dispatcher.h"
#include "segment.h"

namespace nb = nanobind;

namespace hostcall {

void bind_calls(nb::module_& m) {
  using NoGil = nb::call_guard<nb::gil_scoped_release>;
  m.attr("MAX_ARGUMENTS") = max_arguments;

  nb::class_<Mismatch>(m, "Mismatch")
      .def_ro("name", &Mismatch::name)
      .def_ro("called", &Mismatch::called)
      .def_ro("registered", &Mismatch::registered);

  nb::class_<CallFailures::Entry>(m, "CallFailure")
      .def_ro("cause", &CallFailures::Entry::cause)
      .def_ro("posted", &CallFailures::Entry::posted);

  nb::class_<Function>(m, "Function")
      .def("take",
           [](Function& function) {
             const Work* work;
             {
               nb::gil_scoped_release released;
               work = &function.take();
             }
             return std::pair(work->calls,
                              nb::bytes(work->words.data(), work->words.size() * sizeof(u64)));
           })
      .def("begin_call", &Function::begin_call)
      .def("finish",
           [](Function& function, nb::bytearray results, nb::bytearray raised,
              const std::string& cause) {
             function.finish(
                 {static_cast<const u64*>(results.data()), results.size() / sizeof(u64)},
                 {static_cast<const u8*>(raised.data()), raised.size()}, cause);
           })
      .def("serve_with", [](Function& self, u64 address) {
        // The thread holds no Python object, so it may outlive the interpreter.
        std::thread([function = self.shared_from_this(), address] {
          function->serve_with(reinterpret_cast<void*>(address));
        }).detach();
      });

  nb::class_<Dispatcher>(m, "Dispatcher")
      .def(
          "__init__",
          [](Dispatcher* self, JobSegment& segment, u64 patience) {
            new (self) Dispatcher(segment.calls(), std::chrono::nanoseconds(patience));
          },
          nb::keep_alive<1, 2>())
      .def("add", &Dispatcher::add)
      .def("share", &Dispatcher::share)
      .def("idle", &Dispatcher::idle)
      .def("take_failures", &Dispatcher::take_failures)
      .def("stop", &Dispatcher::stop, NoGil());
}

}  // namespace hostcall
