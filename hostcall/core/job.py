"""One device's attachment to the daemon: binding it, keeping the store up with it, and leaving."""

from __future__ import annotations

import contextlib
import math
import threading
import time
from collections.abc import Iterator, Sequence

from hostcall import _native
from hostcall.calls.functions import Functions
from hostcall.core import hang_watch, identity
from hostcall.core.attachment import Attachment
from hostcall.core.echo import Echo
from hostcall.core.reporter import Reporter, warn
from hostcall.devices.device import Device, DeviceFault, Loaded, unexplained
from hostcall.errors import HostcallError, KernelError
from hostcall.options import Options
from hostcall.text import remark, remark_each, remark_indented
from hostcall.wire import attach, home, notes, runs
from hostcall.wire.connection import Connection

INTERRUPTED_SECONDS = 1.0
_BUSY_SECONDS = 0.1
_SITES_PER_NOTE_BYTES = 30_000  # with one more site of the largest size, a note still fits a frame


class BaseJob:
    """An `implicit` job serves a program that did not ask for it, so it remarks where another would
    warn or raise. It lasts as long as the process `pid`."""

    id: str

    def __init__(
        self,
        device: Device,
        name: str,
        labels: dict[str, str],
        options: Options,
        implicit: bool,
        pid: int,
    ) -> None:
        self.name, self.backend, self.device = name, device.backend, device.index
        self._device, self._options, self._implicit = device, options, implicit
        self._warn = remark_indented if implicit else warn
        self._lock = threading.RLock()
        self._closed = False
        self._failure: KernelError | None = None
        self._stalled = self._faulted = False
        self._sites_noted = self._failures_seen = 0
        self._activity: int | None = 0  # the segment's, when all had been echoed

        try:
            device.prepare(options.heap_limit if options.heap == "cuda" else None)
        except DeviceFault as fault:
            raise unexplained(fault) from None
        where, patience = home.find(), options.patience
        about = (device.backend, device.index, options.shift, device.clock_offset())
        who = attach.Identity(
            name, identity.run(), identity.process(), labels, *about, identity.under()
        )
        self._attachment = Attachment(where, who, patience, pid)
        self.id, self._segment = self._attachment.id, self._attachment.segment
        self._functions = Functions(self._segment, patience)
        try:
            self._note_sites()
            device.bind(self._segment, self._attachment.memfd, options)
        except BaseException:
            self._functions.stop()
            self._attachment.detach(wait=True)
            raise
        device.launched.clear()
        device.explain = self._explain
        self._reporter = Reporter(
            Connection(where, patience, max(patience, 10.0)), self.id, self._warn
        )
        self._echo = Echo(Connection(where, patience, patience), self.id) if options.echo else None
        if device.backend == "cuda":
            hang_watch.start(device, self._attachment, options, pid, self._explain_hang)
        runs.report(runs.Attached(self.id))

    def synchronize(self, timeout: float | None = None) -> None:
        """Waits for all streams, and then until their records are stored and echoed.

        Raises KernelError after a fatal failure, and TimeoutError after `timeout` seconds.
        """
        self._require_open()
        deadline = _deadline(timeout)
        fault = None
        try:
            try:
                self._device.wait(timeout)
            except DeviceFault as error:
                fault = error
            with self._lock:
                self._require_open()
                self._collect(fault, deadline)
        except TimeoutError:
            if time.monotonic() < deadline:  # it is the user's own, as from a signal handler
                raise
            raise TimeoutError(f"job {self.id} is still busy after {timeout:g} s") from None

    def close(self) -> None:
        """Synchronizes and detaches. Raises a KernelError that has not been raised yet."""
        self._close(None)

    def _is_open(self) -> bool:
        """A job ends with its context, which the program may have reset."""
        if not self._closed and self._device.was_reset():
            with self._lock:
                if not self._closed:
                    self._say_reset()
                    self._segment.set_context_dead()
                    self._detach(idle=False)
        return not self._closed

    def _close_for_reset(self) -> None:
        if not self._closed and not self._implicit:  # an implicit job has a successor
            self._say_reset()
        self._close_at_exit()

    def _say_reset(self) -> None:
        self._warn(f"job {self.id} ends here, since the program resets its device")

    def _require_open(self) -> None:
        if not self._is_open():
            raise HostcallError(f"job {self.id} is closed in this process: attach again")

    def _adopt(self, framework: str, module: Loaded) -> None:
        """A closed job does this too, so that the next one serves the module."""
        self._device.adopt(module)
        self._fill(module)
        if not self._closed:
            self._note_sites()
        kernels = {site.kernel for site in module.sites if site.kernel}
        runs.report(runs.Served(framework, len(kernels), len(module.sites)))

    def _fill(self, module: Loaded) -> None:
        """The context comes last, since it is what turns the runtime on."""
        for name, value in (
            ("__hostcall_first_site", module.first_site),
            ("__hostcall_boundscheck", self._options.boundscheck),
            ("__hostcall_context", self._device.context),
        ):
            with self._device.current():
                if found := module.find_global(name):
                    self._device.write(found[0], value.to_bytes(found[1], "little"))

    def _has_news(self) -> bool:
        with self._lock:
            if self._closed or self._failure:
                return False
            return self._activity is None or self._activity != self._segment.activity()

    def _follow(self) -> None:
        """After a framework's own synchronize: as ours, but it waits for no kernel, and leaves the
        raising to the framework."""
        with self._lock:
            if self._is_open() and not self._failure:
                try:
                    self._collect(None, math.inf, idle=False)
                except KernelError as error:
                    remark_each(str(error))

    def _note_sites(self) -> None:
        with self._lock:
            first, self._sites_noted = self._sites_noted, len(self._device.sites)
            for sites in _in_notes(self._device.sites[first : self._sites_noted]):
                self._attachment.note(notes.Sites(first, sites))
                first += len(sites)
                if any(site.calls for site in sites):
                    self._functions.start()

    def _collect(self, fault: DeviceFault | None, deadline: float, idle: bool = True) -> None:
        """Brings the store, the echo and the user up to date with the kernels that have ended."""
        if self._failure:
            raise self._failure.with_traceback(None)
        device, segment = self._device, self._segment
        failures = self._failures_seen
        if fault is None or device.readable_after_fault:
            try:
                failures = self._settle(deadline, idle)
            except DeviceFault as late:  # from a kernel that another thread has launched since
                fault = late
        # After a fault, a call may have been cut short in its port.
        causes = [] if fault else self._functions.wait(deadline)
        for cause in causes:
            self._attachment.note(cause)
        if fault:
            self._faulted = True
            self._attachment.note(self._reporter.fault_note(fault, device.launched))
            if not device.readable_after_fault:
                segment.set_context_dead()

        self._stalled = not self._attachment.wait_until_stored(deadline)
        self._activity = segment.activity()
        if self._echo and not self._stalled:
            sequence = segment.sequence(_native.PRINT_RING)
            if not self._echo.wait_for(sequence, self._options.patience, deadline):
                self._warn(f"the daemon is not echoing: `hostcall tail {self.id}` has the output")
            elif not fault:
                self._reporter.unechoed(segment, self._echo.lost)
        if self._stalled:
            self._reporter.stall(self._options.patience, self._attachment.trouble)
        self._reporter.losses(segment, self._attachment.home_trouble)
        if fault:
            self._failure = self._reporter.kernel_error(fault, device.launched, self._stalled)
            raise self._failure
        if (causes or failures != self._failures_seen) and not self._stalled:
            self._failures_seen = failures
            self._reporter.warn_of_failures()
        device.launched.clear()

    def _settle(self, deadline: float, idle: bool) -> int:
        """Tells the daemon the device's counts, and returns that of failures."""
        device, began = self._device, time.monotonic()
        while True:
            failures = self._segment.settle(device.read(device.context, _native.PROGRESS_BYTES))
            if failures is not None:
                break
            # A kernel on another stream or from another thread is waiting for room.
            if idle:
                device.wait(deadline - time.monotonic())
            elif time.monotonic() - began > _BUSY_SECONDS:
                return self._failures_seen
        if failures != self._failures_seen:
            for tally in _native.tallies(device.read(device.context, _native.TALLIED_BYTES)):
                self._attachment.note(notes.Tally(*tally))
        return failures

    def _explain(self, fault: DeviceFault) -> KernelError:
        with self._lock:
            try:
                self._collect(fault, math.inf)
            except KernelError as error:
                return error
        raise AssertionError("a fault is always raised")

    def _explain_hang(self) -> None:
        """It takes no lock, since the thread that is stuck in the driver may hold it."""
        fault = DeviceFault("the driver has not reported it", assertion=True)
        error = self._reporter.kernel_error(fault, self._device.launched, stalled=False)
        remark_each(str(error))

    def _close_at_exit(self) -> None:
        try:
            self._close(self._options.patience)
        except KernelError as error:
            remark_each(str(error))
        except HostcallError as error:
            remark(str(error))

    def _close(self, timeout: float | None) -> None:
        if not self._is_open():
            return
        idle = bool(self._failure)
        deadline = _deadline(timeout)
        try:
            if not self._failure:
                with contextlib.suppress(DeviceFault):
                    self._device.wait(timeout)
                idle = True
                self.synchronize(timeout)
        except TimeoutError:
            if time.monotonic() < deadline:  # it is the user's own
                raise
            self._stalled = idle
            if idle:
                self._warn(f"closing before all output is echoed: `hostcall tail {self.id}` has it")
            else:
                self._warn(f"job {self.id} is closed while a kernel runs, and hears no more of it")
        finally:
            self._detach(idle and (self._device.readable_after_fault or not self._faulted))

    def _detach(self, idle: bool) -> None:
        with self._lock:
            if self._closed:
                return
            self._closed = True
            self._device.explain = unexplained
            self._functions.stop()
            if idle:
                self._segment.set_closed()
            self._attachment.detach(wait=not self._stalled)
            if self._echo:
                self._echo.stop(0 if self._stalled else INTERRUPTED_SECONDS)
            self._reporter.close()
            if idle:
                self._device.unbind()
                self._functions.release_arrays()
            elif not self._device.lost_by:
                self._device.turn_away()

    def _abandon(self) -> None:
        """For the child of a fork."""
        if not self._closed:
            self._closed = True
            self._attachment.abandon()
        self._device.lost_by = "a fork"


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
            batch, size = [], 0
    if batch:
        yield batch
