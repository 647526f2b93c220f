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
from hostcall.api import hooks
from hostcall.api.module import Module
from hostcall.calls.signature import Signature
from hostcall.cells import Leaks
from hostcall.compile.program import Source
from hostcall.core.base_job import INTERRUPTED_SECONDS, BaseJob
from hostcall.core.everywhere import with_asserts
from hostcall.devices.device import DeviceFault, Loaded, LocalDevice
from hostcall.errors import KernelError
from hostcall.options import Options
from hostcall.wire import control, notes, reports
from hostcall.wire import since as times
from hostcall.wire.connection import Connection

T = TypeVar("T")

_REPORT_SECONDS = 120.0  # the books can be hundreds of millions of records behind


class Job(BaseJob):
    """Made by `hostcall.attach`."""

    _device: LocalDevice

    def __init__(
        self,
        device: LocalDevice,
        name: str,
        labels: dict[str, str],
        options: Options,
        implicit: bool,
    ) -> None:
        super().__init__(device, name, labels, options, implicit, os.getpid())
        self._blocks: list[contextlib.ExitStack] = []
        try:
            for code in list(device.loaded.values()):
                self._fill(code)
        except BaseException:  # a hook of the user's
            self.close()
            raise

    @property
    def xp(self) -> ModuleType:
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
        self._require_open()
        request = Source.checked(source, os.fspath(filename), options, name_expressions or ())
        request = msgspec.structs.replace(request, options=with_asserts(request.options))
        try:
            code = self._device.load(request)
            self._fill(code)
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
        return self._functions.shared(self._device, shape, dtype)

    def mark(self, name: str) -> None:
        """Names the moment after all work launched so far, which it waits for."""
        name = times.check_mark_name(name)
        self.synchronize()
        printed, allocated = map(self._segment.head, (_native.PRINT_RING, _native.HEAP_RING))
        self._attachment.note(notes.Mark(name, printed, allocated, time.time()))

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
        return Leaks(
            self._ask(control.GetLeaks(job=self.id, since=times.resolve(since)), reports.Leak)
        )

    def view(self, address: int, shape: int | Sequence[int], dtype: DTypeLike) -> NDArray[Any]:
        """A block of heap="host" as a numpy array, in place. It is valid until the block's free."""
        return self._device.heaps.view(operator.index(address), shape, dtype)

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
                self._close(INTERRUPTED_SECONDS if hurried else self._options.patience)

    def __repr__(self) -> str:
        state = "closed" if self._closed else f"on {self.backend}:{self.device}"
        return f"<hostcall job {self.id} {self.name!r}, {state}>"

    def _ask(self, request: control.Request, kind: type[T]) -> list[T]:
        place, patience = self._reporter.connection.place, self._options.patience
        with contextlib.closing(Connection(place, patience, max(patience, _REPORT_SECONDS))) as own:
            return own.rows(request, kind)

    def _fill(self, module: Loaded) -> None:
        super()._fill(module)
        hooks.fill(self, module)
