"""What follows a synchronize: bringing the store, the echo and the user up to date."""

from __future__ import annotations

import atexit
import dataclasses
import sys
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

from hostcall import _native
from hostcall.calls.functions import Functions
from hostcall.core.daemon_link import DaemonLink
from hostcall.core.reporter import Reporter
from hostcall.devices.device import Device
from hostcall.devices.echo import Echo
from hostcall.driver.faults import DeviceFault, Fault
from hostcall.errors import HostcallError, KernelError
from hostcall.wire.jobs import notes, runs
from hostcall.wording.text import remark_each

if TYPE_CHECKING:
    from hostcall.facts.run import Run

_BUSY_SECONDS = 0.1
_STILL_SECONDS = 1.0  # in which a writer that waits for room would have polled
_KERNEL_CHARACTERS = 1000
_MESSAGE_CHARACTERS = 4000


class Collector:
    """Gathers what a job's kernels have left. For one thread at a time."""

    def __init__(
        self, device: Device, link: DaemonLink, functions: Functions, warn: Callable[[str], None]
    ) -> None:
        self.failure: KernelError | None = None
        self.faulted = False  # even if explaining it was interrupted
        self.daemon_stalled = False
        self.echo: Echo | None = None
        # The segment's, by ring, when all had been echoed and told of.
        self.activity: dict[int, int | None] = {_native.PRINT_RING: 0, _native.FAILURE_RING: 0}
        self.explains_all = True  # False if another job has kernels in the same context
        self.examine: Callable[[Fault], Fault] = lambda fault: fault  # before it is explained
        # Once a fault is stored. It may write more notes, from the facts that it can ask for.
        self.follow_up: Callable[[Callable[[], Run]], None] | None = None
        self._device = device
        self._link = link
        self._functions = functions
        self._failures_seen = 0
        self._reporter = Reporter(link, warn)

    def collect(self, fault: Fault | None, deadline: float, idle: bool = True) -> None:
        """Raises KernelError after a fault. `idle` says that the device has been waited for."""
        if self.failure:
            raise self.failure.with_traceback(None)
        failures = self._failures_seen
        if fault is None or self._device.readable_after_fault:
            try:
                failures = self._send_counts(deadline, idle)
            except DeviceFault as late:  # from a kernel that another thread has launched since
                fault = late.fault
        if fault:  # a host call may have been cut short, so none is waited for
            noticed_at = time.time()
            fault = self.examine(self._with_candidates(fault))
            self._send_fault(fault, noticed_at)
            self._await_daemon(deadline)
            if self.follow_up and not self.daemon_stalled:
                self.follow_up(self._reporter.facts)
                self.daemon_stalled = not self._link.wait_until_stored(deadline)
            # A companion's error reaches no program, so it needs words only if `run` has gone.
            is_left_to_run = self._device.is_remote and self._leave_to_run()
            asks_daemon = not (self.daemon_stalled or is_left_to_run)
            self.failure = self._reporter.kernel_error(fault, asks_daemon)
            atexit.register(self._note_if_uncaught)
            raise self.failure

        failed_calls = self._functions.wait(deadline)
        for note in failed_calls:
            self._link.notes.write(note)
        self._await_daemon(deadline)
        if (failed_calls or failures != self._failures_seen) and not self.daemon_stalled:
            self._failures_seen = failures
            self._reporter.warn_of_failures()
        self._device.launched.clear()

    def has_news(self) -> bool:
        now = self._link.segment.activity
        return any(seen is None or seen != now(ring) for ring, seen in self.activity.items())

    def check_guards(self, kind: str, deadline: float) -> None:
        """Of the blocks that an idle device still has in that heap."""
        found = [*self._device.heaps.overruns(kind)]
        for note in found:
            self._link.notes.write(note)
        if found and self._link.wait_until_stored(deadline):
            self._reporter.warn_of_failures()

    def tell(self, error: KernelError) -> None:
        """Of a failure that the program does not get as a KernelError. Under `hostcall run`, that
        tells of it, after the program's own traceback. But a test's goes in pytest's report."""
        if not self._leave_to_run() and (self.explains_all or error.thread is not None):
            remark_each(str(error))
            if not self.daemon_stalled:  # or `run` may find more to say
                runs.report(runs.Explained(self._link.id))

    def explain_hang(self) -> None:
        """Tells of the failure that the driver has missed. Any thread may call it, since the one
        that collects is stuck."""
        fault = self._with_candidates(Fault("assert", "the driver has not reported it"))
        self.tell(self._reporter.kernel_error(fault, asks_daemon=True))

    def close(self) -> None:
        self._reporter.close()

    def _leave_to_run(self) -> bool:
        run = runs.settings()
        can_ask = run and run.home == str(self._link.home.store) and not self.daemon_stalled
        if not can_ask or runs.is_captured_by_pytest(self._device.pid):
            return False
        return runs.report(runs.Failed(self._link.id))

    def _note_if_uncaught(self) -> None:
        if getattr(sys, "last_value", None) is self.failure:  # Python has printed it
            runs.report(runs.Explained(self._link.id))

    def _with_candidates(self, fault: Fault) -> Fault:
        return dataclasses.replace(fault, candidates=tuple(sorted(self._device.suspects())))

    def _send_counts(self, deadline: float, idle: bool) -> int:
        """Tells the daemon the device's counts, and returns that of failures."""
        device = self._device
        began = moved = time.monotonic()
        progress = b""
        while True:
            before, progress = progress, device.read(device.runtime_context, _native.PROGRESS_BYTES)
            failures = self._link.segment.settle(progress)
            if failures is not None:
                break
            if progress != before:
                moved = time.monotonic()
            elif time.monotonic() - moved > _STILL_SECONDS:
                self._link.notes.write(notes.Watched(all_code=False))
                raise HostcallError(
                    "a stray write has hit hostcall's own memory on the device, so what kernels "
                    "have reported may be incomplete: `hostcall run --guard` can find that write"
                )
            # A kernel on another stream or from another thread is waiting for room.
            if idle:
                device.wait(deadline - time.monotonic())
            elif time.monotonic() - began > _BUSY_SECONDS:
                return self._failures_seen
        if failures != self._failures_seen:
            tallied = device.read(device.runtime_context, _native.TALLIED_BYTES)
            for tally in _native.tallies(tallied):
                self._link.notes.write(notes.Tally(*tally))
        return failures

    def _send_fault(self, fault: Fault, noticed_at: float) -> None:
        self.faulted = True
        kernel = fault.kernel and fault.kernel[:_KERNEL_CHARACTERS]
        self.explains_all &= not fault.is_anothers
        if self.explains_all:
            message = str(fault)[:_MESSAGE_CHARACTERS]
            self._link.notes.write(
                notes.Fault(
                    fault.kind, message, kernel, fault.cause, noticed_at, [*fault.other_jobs]
                )
            )
        if not self._device.readable_after_fault:
            self._link.segment.set_context_dead()

    def _await_daemon(self, deadline: float) -> None:
        """Waits until all is echoed and stored, and warns of what will not be."""
        if self.echo:
            self.echo.wait_until_shown(deadline)
        self.daemon_stalled = not self._link.wait_until_stored(deadline)
        self.activity = {ring: self._link.segment.activity(ring) for ring in self.activity}
        if self.daemon_stalled:
            self._reporter.warn_of_stall()
        if self.echo:
            self.echo.wait_until_shown(deadline)  # what came meanwhile is no longer news
            self._reporter.warn_of_echo(self.echo, self._device.sites)
        self._reporter.warn_of_losses()
