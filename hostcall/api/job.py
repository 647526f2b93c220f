"""A job as a Python program uses it."""

from __future__ import annotations

import contextlib
import operator
import os
import time
from collections.abc import Callable, Sequence
from types import ModuleType, TracebackType
from typing import Any, TypeVar

import msgspec
from numpy.typing import DTypeLike, NDArray

from hostcall import _native
from hostcall.api.module import Module
from hostcall.calls import provided
from hostcall.compile.program import Source
from hostcall.core import interposer
from hostcall.core.job import INTERRUPTED_SECONDS, JobCore
from hostcall.core.run_settings import requested
from hostcall.devices.device import LocalDevice
from hostcall.driver.faults import DeviceFault
from hostcall.errors import HostcallError, KernelError
from hostcall.facts.memory import Allocs, Leak
from hostcall.source_files import declarations
from hostcall.views import flat_rows
from hostcall.views.cells import Leaks
from hostcall.views.flat_rows import ErrorGroup
from hostcall.wire.jobs import notes
from hostcall.wire.queries import asking, control, memory_kinds
from hostcall.wire.queries import since as times
from hostcall.wire.queries.connection import Connection

T = TypeVar("T")

_REPORT_SECONDS = 120.0  # the ledger can be hundreds of millions of records behind


def job_for(core: JobCore) -> Job:
    """The same object each time, so that a hook gets the one that `attach` returns."""
    if not isinstance(core.public, Job):
        core.public = Job(core)
    return core.public


class Job:
    """Compiles kernels for one device, and reports on them. `hostcall.attach` makes it."""

    id: str

    def __init__(self, core: JobCore) -> None:
        assert isinstance(core.device, LocalDevice)
        self.id = core.id
        self.name = core.name
        self.backend = core.device.backend
        self.device = core.device.index
        self._core = core
        self._device = core.device
        self._open_blocks: list[contextlib.ExitStack] = []

    @property
    def xp(self) -> ModuleType:
        """The array library for this device: cupy, or numpy on the CPU."""
        return self._device.xp

    def compile(
        self,
        source: str,
        *,
        filename: str = "kernel.cu",
        options: Sequence[str] = (),
        name_expressions: Sequence[str] | None = None,
    ) -> Module:
        """Compiles CUDA C++, or takes it from the cache. Raises CompileError."""
        self._core.require_open()
        request = Source.checked(source, os.fspath(filename), options, name_expressions or ())
        compiler_options = requested.compiler_options(request.options)
        try:
            code = self._device.load(msgspec.structs.replace(request, options=compiler_options))
            self._core.connect(code)
            self._core.note_source(request.filename, source)
            interposer.declare(declarations.in_source(source))
        except DeviceFault as error:
            raise self._core.explain(error.fault) from None
        return Module(self._device, code)

    def function(
        self, signature: str, *, name: str | None = None, batch: bool = False
    ) -> Callable[[T], T]:
        """A decorator that lets kernels call a Python or C function, by its name or by `name`."""
        self._core.require_open()

        def register(function: provided.Provided) -> None:
            self._core.require_open()
            self._core.functions.register(*function)

        return provided.decorator(signature, name, batch, register)

    def shared(self, shape: int | Sequence[int], dtype: DTypeLike) -> NDArray[Any]:
        """A zeroed numpy array that kernels use in place, and may pass to host functions."""
        self._core.require_open()
        return self._core.functions.shared(self._device, shape, dtype)

    def synchronize(self, timeout: float | None = None) -> None:
        """Waits for all streams, and then until their records are stored and echoed.

        Raises KernelError after a fatal failure, and TimeoutError after `timeout` seconds.
        """
        self._core.synchronize(timeout)

    def mark(self, name: str) -> None:
        """Names the moment after all work launched so far, which it waits for."""
        name = times.check_mark_name(name)
        self.synchronize()
        link = self._core.link
        printed = link.segment.head(_native.PRINT_RING)
        allocated = link.segment.head(_native.HEAP_RING)
        link.notes.write(notes.Mark(name, printed, allocated, time.time()))

    def errors(self, *, memory: str | None = None) -> list[ErrorGroup]:
        """Synchronizes, and returns this job's failures, fatal or not. A `memory` other than the
        heap adds the host's failed allocation and frees."""
        with contextlib.suppress(KernelError):
            self.synchronize()
        with self._connect() as connection:
            run = asking.run_of_job(connection, self.id, _is_of_context(memory))
        return flat_rows.of_failures(run, memory)

    def allocs(self, *, launches: bool = False, memory: str | None = None) -> list[Allocs]:
        """Synchronizes, and returns the memory use of each kernel or host line. Or else the heap's
        for each launch."""
        memory = memory_kinds.checked(memory, launches)
        return self._ask(control.GetAllocs(job=self.id, by_launch=launches), memory, Allocs)

    def leaks(self, *, since: times.Since = None, memory: str | None = None) -> list[Leak]:
        """Synchronizes, and returns the live blocks by site, largest first."""
        request = control.GetLeaks(job=self.id, since=times.resolve(since))
        return Leaks(self._ask(request, memory, Leak), memory or "heap")

    def view(self, address: int, shape: int | Sequence[int], dtype: DTypeLike) -> NDArray[Any]:
        """A block of heap="host" as a numpy array, in place. It is valid until the block's free."""
        return self._device.heaps.view(operator.index(address), shape, dtype)

    def close(self) -> None:
        """Synchronizes and detaches. Raises a KernelError that has not been raised yet."""
        self._core.close()

    def __enter__(self) -> Job:
        self._core.require_open()
        self._open_blocks.append(contextlib.ExitStack())
        self._open_blocks[-1].enter_context(self._device.current())
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        with self._open_blocks.pop():
            if kind is None:
                self._core.close()
            else:  # the block may be leaving because a kernel will not end
                hurried = issubclass(kind, KeyboardInterrupt | TimeoutError)
                self._core.close(INTERRUPTED_SECONDS if hurried else self._core.options.patience)

    def __repr__(self) -> str:
        state = "closed" if self._core.closed else f"on {self.backend}:{self.device}"
        return f"<hostcall job {self.id} {self.name!r}, {state}>"

    def _ask(self, request: control.MemoryRequest, memory: str | None, kind: type[T]) -> list[T]:
        request.memory, request.of_context = memory_kinds.checked(memory), _is_of_context(memory)
        self.synchronize()
        with self._connect() as connection:
            return connection.rows(request, kind)

    def _connect(self) -> contextlib.closing[Connection]:
        home, patience = self._core.link.home, self._core.options.patience
        return contextlib.closing(Connection(home, patience, max(patience, _REPORT_SECONDS)))


def _is_of_context(memory: str | None) -> bool:
    """Whether the host's allocations are asked for. Raises if they are not tracked."""
    kinds = set(memory_kinds.judged(memory)) - {"heap"}
    if kinds and (why := memory_kinds.why_unwatched(kinds, bool(interposer.library()))):
        raise HostcallError(why)
    return bool(kinds)
