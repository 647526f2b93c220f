"""A job: one device's attachment to the daemon."""

from __future__ import annotations

import contextlib
import math
import operator
import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from types import ModuleType, TracebackType
from typing import Any, TypeVar

from numpy.typing import DTypeLike, NDArray

from hostcall import _native, hooks, identity
from hostcall.attachment import Attachment
from hostcall.backends.device import Device, DeviceFault, unexplained
from hostcall.backends.program import Source
from hostcall.echo import Echo
from hostcall.errors import HostcallError, KernelError
from hostcall.functions import Functions
from hostcall.module import Module
from hostcall.options import Options
from hostcall.reporter import Reporter, warn
from hostcall.signature import Signature
from hostcall.wire import attach, control, home, notes, reports
from hostcall.wire import since as times
from hostcall.wire.connection import Connection

T = TypeVar("T")

_INTERRUPTED_SECONDS = 1.0
_SITES_PER_NOTE_BYTES = 30_000  # with one more site of the largest size, a note still fits a frame


class Job:
    """Made by `hostcall.attach`."""

    id: str
    name: str
    backend: str
    device: int
    xp: ModuleType

    def __init__(self, device: Device, name: str, labels: dict[str, str], options: Options) -> None:
        self.name, self.backend = name, device.backend
        self.device, self.xp = device.index, device.xp
        self._device: Device = device
        self._options: Options = options
        self._lock = threading.RLock()
        self._closed = False
        self._failure: KernelError | None = None
        self._stalled = self._faulted = False
        self._sites_noted = self._failures_seen = 0
        self._blocks: list[contextlib.ExitStack] = []

        try:
            device.prepare(options.heap_limit if options.heap == "cuda" else None)
        except DeviceFault as fault:
            raise unexplained(fault) from None
        where, patience = home.find(), options.patience
        about = (device.backend, device.index, options.shift, device.clock_offset())
        who = attach.Identity(name, identity.run(), identity.process(), labels, *about)
        self._attachment = Attachment(where, who, patience)
        self.id, self._segment = self._attachment.id, self._attachment.segment
        self._functions = Functions(device, self._segment, patience)
        try:
            self._note_sites()
            device.bind(self._segment, options)
        except BaseException:
            self._functions.stop()
            self._attachment.detach(wait=True)
            raise
        device.launched.clear()
        device.explain = self._explain
        self._reporter = Reporter(Connection(where, patience, max(patience, 10.0)), self.id)
        self._echo = Echo(Connection(where, patience, patience), self.id) if options.echo else None
        try:
            for code in list(device.loaded.values()):
                hooks.fill(self, code)
        except BaseException:  # a hook of the user's
            self.close()
            raise

    def compile(
        self,
        source: str,
        *,
        filename: str = "kernel.cu",
        options: Sequence[str] = (),
        name_expressions: Sequence[str] | None = None,
    ) -> Module:
        """Compiles CUDA C++, or takes it from the cache. Raises CompileError."""
        self._require_open()
        request = Source.checked(source, os.fspath(filename), options, name_expressions or ())
        try:
            code = self._device.load(request)
            hooks.fill(self, code)
        except DeviceFault as fault:
            raise self._explain(fault) from None
        self._note_sites()
        return Module(self._device, code)

    def function(
        self, signature: str, *, name: str | None = None, batch: bool = False
    ) -> Callable[[T], T]:
        """A decorator that lets kernels call a Python or C function, by its name or by `name`."""
        self._require_open()
        parsed = Signature.parse(signature)

        def register(function: T) -> T:
            self._require_open()
            if not (chosen := name or getattr(function, "__name__", None)):
                raise ValueError("the function has no name of its own: give it one with name=")
            self._functions.register(chosen, parsed, function, batch)
            return function

        return register

    def shared(self, shape: int | Sequence[int], dtype: DTypeLike) -> NDArray[Any]:
        """A zeroed numpy array that kernels use in place, and may pass to host functions."""
        self._require_open()
        return self._functions.shared(shape, dtype)

    def synchronize(self, timeout: float | None = None) -> None:
        """Waits for all streams, and then until their records are stored and echoed.

        Raises KernelError after a fatal failure, and TimeoutError after `timeout` seconds.
        """
        self._require_open()
        deadline = math.inf if timeout is None else time.monotonic() + timeout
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
            raise TimeoutError(f"job {self.id} is still busy after {timeout:g} s") from None

    def mark(self, name: str) -> None:
        """Names the moment after all work launched so far, which it waits for."""
        times.check_mark_name(name)
        self.synchronize()
        heads = map(self._segment.head, (_native.PRINT_RING, _native.HEAP_RING))
        self._attachment.note(notes.Mark(name, *heads))

    def errors(self) -> list[reports.ErrorGroup]:
        """Synchronizes, and returns this job's failures, fatal or not."""
        with contextlib.suppress(KernelError):
            self.synchronize()
        return self._ask(control.GetErrors(job=self.id), reports.ErrorGroup)

    def allocs(self, *, launches: bool = False) -> list[reports.Allocs]:
        """Synchronizes, and returns the books of each kernel, or of each launch."""
        self.synchronize()
        return self._ask(control.GetAllocs(job=self.id, by_launch=launches), reports.Allocs)

    def leaks(self, *, since: times.Since = None) -> list[reports.Leak]:
        """Synchronizes, and returns the live blocks by site, largest first."""
        self.synchronize()
        return self._ask(control.GetLeaks(job=self.id, since=times.resolve(since)), reports.Leak)

    def view(self, address: int, shape: int | Sequence[int], dtype: DTypeLike) -> NDArray[Any]:
        """A block of heap="host" as a numpy array, in place. It is valid until the block's free."""
        return self._device.heaps.view(operator.index(address), shape, dtype)

    def close(self) -> None:
        """Synchronizes and detaches. Raises a KernelError that has not been raised yet."""
        self._close(None)

    def __enter__(self) -> Job:
        self._require_open()
        self._blocks.append(contextlib.ExitStack())
        self._blocks[-1].enter_context(self._device.current())
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        with self._blocks.pop():
            if kind is None:
                self._close(None)
            else:  # the block may be leaving because a kernel will not end
                hurried = issubclass(kind, KeyboardInterrupt | TimeoutError)
                self._close(_INTERRUPTED_SECONDS if hurried else self._options.patience)

    def __repr__(self) -> str:
        state = "closed" if self._closed else f"on {self.backend}:{self.device}"
        return f"<hostcall job {self.id} {self.name!r}, {state}>"

    def _require_open(self) -> None:
        if self._closed:
            raise HostcallError(f"job {self.id} is closed in this process: attach again")

    def _ask(self, request: control.Request, kind: type[T]) -> list[T]:
        with self._lock:
            return self._reporter.connection.rows(request, kind)

    def _note_sites(self) -> None:
        with self._lock:
            first, self._sites_noted = self._sites_noted, len(self._device.sites)
            for sites in _in_notes(self._device.sites[first : self._sites_noted]):
                self._attachment.note(notes.Sites(first, sites))
                first += len(sites)
                if any(site.calls for site in sites):
                    self._functions.start()

    def _collect(self, fault: DeviceFault | None, deadline: float) -> None:
        """Brings the store, the echo and the user up to date with a device that is idle or dead."""
        if self._failure:
            raise self._failure.with_traceback(None)
        device, segment = self._device, self._segment
        failures = self._failures_seen
        if fault is None or device.readable_after_fault:
            try:
                failures = self._settle(deadline)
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
        if self._echo and not self._stalled:
            sequence = segment.sequence(_native.PRINT_RING)
            if not self._echo.wait_for(sequence, self._options.patience, deadline):
                warn(f"the daemon is not echoing: `hostcall tail {self.id}` has the output")
            elif not fault:
                self._reporter.unechoed(segment, self._echo.lost)
        if self._stalled:
            self._reporter.stall(self._options.patience, self._attachment.trouble)
        self._reporter.losses(segment)
        if fault:
            self._failure = self._reporter.kernel_error(fault, device.launched, self._stalled)
            raise self._failure
        if (causes or failures != self._failures_seen) and not self._stalled:
            self._failures_seen = failures
            self._reporter.warn_of_failures()
        device.launched.clear()

    def _settle(self, deadline: float) -> int:
        """Tells the daemon the device's counts, and returns that of failures."""
        device = self._device
        while True:
            failures = self._segment.settle(device.read(device.context, _native.PROGRESS_BYTES))
            if failures is not None:
                break
            # Another thread has launched a kernel since we waited.
            device.wait(deadline - time.monotonic())
        if failures != self._failures_seen:
            for tally in _native.tallies(device.read(device.context, _native.CONTEXT_BYTES)):
                self._attachment.note(notes.Tally(*tally))
        return failures

    def _explain(self, fault: DeviceFault) -> KernelError:
        with self._lock:
            try:
                self._collect(fault, math.inf)
            except KernelError as error:
                return error
        raise AssertionError("a fault is always raised")

    def _close(self, timeout: float | None) -> None:
        if self._closed:
            return
        idle = bool(self._failure)
        try:
            if not self._failure:
                with contextlib.suppress(DeviceFault):
                    self._device.wait(timeout)
                idle = True
                self.synchronize(timeout)
        except TimeoutError:
            self._stalled = idle
            if idle:
                warn(f"closing before all output is echoed: `hostcall tail {self.id}` has it")
            else:
                warn(f"job {self.id} is closed while a kernel runs, and hears no more of it")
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
                self._echo.stop(0 if self._stalled else _INTERRUPTED_SECONDS)
            self._reporter.close()
            if idle:
                self._device.unbind()
                self._functions.release_arrays()
            else:
                self._device.turn_away()

    def _abandon(self) -> None:
        """For the child of a fork."""
        if not self._closed:
            self._closed = True
            self._attachment.abandon()
        self._device.inherited = True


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
