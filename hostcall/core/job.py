"""The job that `attach`, the adapters, the companion and the pytest plugin all use."""

from __future__ import annotations

import contextlib
import math
import threading
import time
from collections.abc import Callable, Iterator, Sequence

from hostcall._native import CONSTANTS
from hostcall.calls import provided
from hostcall.calls.functions import Functions
from hostcall.core import hang_watch, identity, running_test
from hostcall.core.collector import Collector
from hostcall.core.daemon_link import DaemonLink
from hostcall.core.reporter import warn
from hostcall.core.run_settings import requested
from hostcall.devices.device import Device, Loaded
from hostcall.driver.faults import DeviceFault, Fault, unexplained
from hostcall.errors import HostcallError, KernelError
from hostcall.instrument.sites import REQUESTS_GLOBAL
from hostcall.source_files import sources
from hostcall.wire.homes import home
from hostcall.wire.jobs import attach, notes, runs
from hostcall.wire.jobs.options import Options
from hostcall.wording.text import encodable, remark, remark_indented

INTERRUPTED_SECONDS = 1.0
_IDLE_SECONDS = 0.05  # in which an idle device says so
_SITES_PER_NOTE_BYTES = 30_000  # with one more site of the largest size, a note still fits a frame

# Called when a job has filled in its own globals of a module.
on_module: list[Callable[[JobCore, Loaded], None]] = []


class JobCore:
    """One device's job: it points the device at a segment, and keeps up with what kernels write.

    An `implicit` job is for a program that did not ask for one, so it remarks where another would
    warn. A job lasts no longer than the process that its device is in.
    """

    def __init__(
        self,
        device: Device,
        name: str,
        labels: dict[str, str],
        options: Options,
        implicit: bool = False,
        memory: int | None = None,  # for the segment
    ) -> None:
        self.device = device
        self.name = name
        self.options = options
        self.closed = False
        self.public: object = None  # the `hostcall.Job` around this, once one has been made
        self._implicit = implicit
        self._warn = remark_indented if implicit else warn
        self._lock = threading.RLock()
        self._sites_lock = threading.RLock()  # apart, since a host function adds sites too
        self._sites_sent = 0
        self._noted_sources: set[tuple[str, int]] = set()
        self._serves_calls = False

        try:
            device.prepare(options.heap_limit if options.heap == "cuda" else None)
        except DeviceFault as earlier:
            raise unexplained(earlier.fault) from None
        who = self._identity(labels)
        self.link = DaemonLink(home.find(), who, options.patience, device.pid, memory)
        self.id = self.link.id
        self.functions = Functions(self.link.segment, options.patience)
        self.collector = Collector(device, self.link, self.functions, self._warn)
        try:
            for note in sources.notes_of_process(device.pid):
                self.link.notes.write(note)
            self._send_sites()
            device.bind(self.link.segment, self.link.memfd, options)
            if options.echo:
                self.collector.echo = device.start_echo(self.link.memfd, options, not implicit)
                self._give_formats(0, device.sites)
        except BaseException:
            self.functions.stop()
            self.link.detach(wait=True)
            raise
        device.launched.clear()
        device.explain = self.explain
        if device.backend == "cuda":
            hang_watch.start(device, self.link, options, self.collector.explain_hang)
        runs.report(runs.Attached(self.id))
        try:
            for module in list(device.loaded.values()):
                self.connect(module)
        except BaseException:  # from a hook of the user's
            self.close()
            raise

    @classmethod
    def for_program(cls, device: Device, options: Options, memory: int | None = None) -> JobCore:
        """An implicit job, with the name and labels that the environment gives."""
        labels = identity.labels({})
        if test := running_test.of_process(device.pid):
            labels.setdefault("test", encodable(test)[-256:])
        return cls(device, identity.default_name(), labels, options, implicit=True, memory=memory)

    @property
    def failure(self) -> KernelError | None:
        """What ended the device's context, once that has been explained."""
        return self.collector.failure

    @property
    def requests_state(self) -> int:
        """The bits of request_layout.h."""
        unchecked = 0 if self.options.boundscheck else CONSTANTS["spans_are_unchecked"]
        return CONSTANTS["requests_are_served"] | unchecked

    def require_open(self) -> None:
        if not self._still_open():
            raise HostcallError(f"job {self.id} is closed in this process: attach again")

    # ---- Modules

    def adopt(self, framework: str, module: Loaded) -> None:
        """Connects a module that a framework has loaded. A closed job does so too, so that the
        module reports to the next one."""
        module.first_site = self.device.add_sites(module.sites)
        self.connect(module)
        kernels = {site.kernel for site in module.sites if site.kernel}
        runs.report(runs.Served(framework, len(kernels), len(module.sites)))

    def connect(self, module: Loaded) -> None:
        """Points a module at the device's runtime context, and tells the daemon its sites."""
        for name, value in (
            ("__hostcall_first_site", module.first_site),
            ("__hostcall_boundscheck", self.options.boundscheck),
            (REQUESTS_GLOBAL, self.requests_state),
            ("__hostcall_context", self.device.runtime_context),  # last: it turns the runtime on
        ):
            with self.device.current():
                if found := module.find_global(name):
                    address, size = found
                    self.device.write(address, value.to_bytes(size, "little"))
        for callback in on_module:
            callback(self, module)
        self._send_sites()

    def add_site(self, site: notes.Site) -> int:
        """For code that has no table of sites. Returns its id."""
        id = self.device.add_sites([site])
        self._send_sites()
        return id

    def note_source(self, file: str, source: str) -> None:
        """It has been compiled under that file's name."""
        if (known := (file, hash(source))) not in self._noted_sources:
            self._noted_sources.add(known)
            if note := sources.note_of_text(file, source):
                self.link.notes.write(note)
            self.link.notes.write(sources.note_of_path(file))

    def serve_calls(self) -> None:
        """Before a kernel that calls host functions can run."""
        if self._serves_calls:
            return
        self._serves_calls = True
        self.functions.start()
        for path in requested.functions:
            try:
                provided.load(path)
            except HostcallError as error:
                runs.report(runs.Missed(str(error)))
        provided.on_added.append(self._register)
        for function in {each.name: each for each in provided.functions}.values():
            if not self.functions.has(function.name):  # the job's own come first
                self._register(function)

    def _register(self, function: provided.Provided) -> None:
        try:
            self.functions.register(*function)
        except (TypeError, ValueError) as error:
            runs.report(runs.Missed(f"the host function {function.name}: {error}"))

    # ---- Keeping up

    def synchronize(self, timeout: float | None = None) -> None:
        """Waits for all streams, and then until their records are stored and echoed."""
        self.require_open()
        deadline = _deadline(timeout)
        try:
            fault = self._wait_for_device(timeout)
            with self._lock:
                self.require_open()
                self.collector.collect(fault, deadline)
        except TimeoutError:
            if time.monotonic() < deadline:  # it is the user's own, as from a signal handler
                raise
            raise TimeoutError(f"job {self.id} is still busy after {timeout:g} s") from None

    def has_news(self) -> bool:
        """Whether `catch_up` has anything to do. It costs a few loads."""
        with self._lock:
            return not (self.closed or self.failure) and self.collector.has_news()

    def catch_up(self) -> None:
        """Follows a framework's own synchronize. It waits for no kernel, and tells of a failure
        that the framework will raise."""
        with self._lock:
            if self._still_open() and not self.failure:
                try:
                    self.collector.collect(None, math.inf, idle=False)
                except KernelError as error:
                    self.collector.tell(error)

    def explain(self, fault: Fault) -> KernelError:
        """The error to raise for a fault that a call of the device has met."""
        with self._lock:
            try:
                self.collector.collect(fault, math.inf)
            except KernelError as error:
                return error
        raise AssertionError("a fault is always raised")

    # ---- Ending

    def close(self, timeout: float | None = None, kernels_until: float = math.inf) -> None:
        """Synchronizes and detaches. Raises a KernelError that has not been raised yet. Kernels
        that still run are waited for no longer than `kernels_until`, on the monotonic clock."""
        if not self._still_open():
            return
        idle = bool(self.failure)
        deadline = min(_deadline(timeout), max(kernels_until, _deadline(_IDLE_SECONDS)))
        try:
            if not self.failure:
                self._wait_for_device(deadline - time.monotonic())
                idle, deadline = True, _deadline(timeout)
                self.synchronize(timeout)
                if self.options.heap_guard:
                    with contextlib.suppress(DeviceFault):  # another thread has launched since
                        self.collector.check_guards(self.options.heap, math.inf)
        except TimeoutError:
            if time.monotonic() < deadline:  # it is the user's own
                raise
            self.collector.daemon_stalled = idle
            if idle:
                self._warn(f"closing before all output is echoed: `hostcall tail {self.id}` has it")
            else:
                self._warn(
                    f"job {self.id} is closed while a kernel runs, so what that reports is lost"
                )
        finally:
            usable = self.device.readable_after_fault or not self.collector.faulted
            self._detach(idle and usable)

    def close_with_remarks(self, kernels_until: float = math.inf) -> None:
        """Closes within `patience`, and prints what `close` would raise."""
        try:
            self.close(self.options.patience, kernels_until)
        except KernelError as error:
            self.collector.tell(error)
        except HostcallError as error:
            remark(str(error))

    def close_at_exit(self, since: float) -> None:
        """The devices of a process wait together, from the moment `since` which it has exited."""
        seconds = self.options.patience
        if self._implicit:
            seconds = requested.seconds_for_kernels_at_exit(seconds)
        self.close_with_remarks(since + seconds)

    def close_before_reset(self) -> None:
        if not self.closed and not self._implicit:  # an implicit job has a successor
            self._warn_of_reset()
        self.close_with_remarks()

    def close_after_reset(self) -> None:
        """For a context that is gone."""
        with self._lock:
            if not self.closed:
                self.device.lost_by = "a reset"
                self.link.segment.set_context_dead()
                self._detach(idle=False)

    def drop_after_fork(self) -> None:
        """Lets go of the parent's job in its child, and tells nobody."""
        if not self.closed:
            self.closed = True
            self._stop_registering()
            self.link.drop_after_fork()
        self.device.lost_by = "a fork"

    def _identity(self, labels: dict[str, str]) -> attach.Identity:
        return attach.Identity(
            name=self.name,
            run=identity.run(),
            process=identity.process(),
            labels=labels,
            backend=self.device.backend,
            device=self.device.index,
            shift=self.options.shift,
            clock_offset=self.device.clock_offset(),
            under=identity.under(),
            checks=identity.checks(),
        )

    def _send_sites(self) -> None:
        if self.closed:
            return
        with self._sites_lock:
            for sites in _in_notes(self.device.sites[self._sites_sent :]):
                self.link.notes.write(notes.Sites(self._sites_sent, sites))
                self._give_formats(self._sites_sent, sites)
                self._sites_sent += len(sites)
                if any(site.calls for site in sites):
                    self.serve_calls()

    def _give_formats(self, first: int, sites: Sequence[notes.Site]) -> None:
        for index, site in enumerate(sites, first):
            if (echo := self.collector.echo) and site.format is not None:
                echo.set_format(index, site.format)

    def _stop_registering(self) -> None:
        with contextlib.suppress(ValueError):
            provided.on_added.remove(self._register)

    def _wait_for_device(self, timeout: float | None) -> Fault | None:
        try:
            self.device.wait(timeout)
        except DeviceFault as error:
            return error.fault
        return None

    def _still_open(self) -> bool:
        """A job ends with its context, which the program may have reset."""
        if not self.closed and self.device.was_reset():
            self._warn_of_reset()
            self.close_after_reset()
        return not self.closed

    def _warn_of_reset(self) -> None:
        self._warn(f"job {self.id} ends here, since the program resets its device")

    def _detach(self, idle: bool) -> None:
        with self._lock:
            if self.closed:
                return
            self.closed = True
            self.device.explain = unexplained
            self._stop_registering()
            self.functions.stop()
            if idle:
                self.link.segment.set_closed()
            self.link.detach(wait=not self.collector.daemon_stalled)
            if echo := self.collector.echo:
                self.collector.echo = None
                echo.close(0 if self.collector.daemon_stalled else INTERRUPTED_SECONDS)
            self.collector.close()
            if idle:
                self.device.unbind()
                self.functions.release_arrays()
            elif not self.device.lost_by:
                self.device.reject_new_calls()


def _deadline(timeout: float | None) -> float:
    return math.inf if timeout is None else time.monotonic() + timeout


def _in_notes(sites: Sequence[notes.Site]) -> Iterator[list[notes.Site]]:
    batch: list[notes.Site] = []
    size = 0
    for site in sites:
        batch.append(site)
        size += len(notes.encode(site))
        if size > _SITES_PER_NOTE_BYTES:
            yield batch
            batch = []
            size = 0
    if batch:
        yield batch
