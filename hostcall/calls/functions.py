"""A job's host functions, and the arrays that they share with kernels."""

from __future__ import annotations

import ctypes
import math
import threading
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from hostcall import _native
from hostcall.calls.signature import Signature, name_hash
from hostcall.devices.device import LocalDevice
from hostcall.wire.jobs import notes

if TYPE_CHECKING:  # numpy would be a third of the time that a companion takes to start
    from numpy.typing import DTypeLike, NDArray

# A C function may still be running when its job closes, so its code is never let go.
_c_functions: list[object] = []


class Functions:
    """A job's host functions. It gives each a thread, and reports why their calls failed."""

    def __init__(self, segment: _native.Segment, patience: float) -> None:
        self._segment = segment
        self._patience = patience
        self._dispatcher: _native.Dispatcher | None = None
        self._threads: list[threading.Thread] = []
        self._names: dict[int, str] = {}  # by their hashes, which are all that the dispatcher has
        self._arrays: list[NDArray[Any]] = []

    def start(self) -> _native.Dispatcher:
        """Starts the dispatcher at first need, so that a job with no calls has no such thread."""
        if self._dispatcher is None:
            self._dispatcher = _native.Dispatcher(self._segment, int(self._patience * 1e9))
        return self._dispatcher

    def has(self, name: str) -> bool:
        return name in self._names.values()

    def register(self, name: str, signature: Signature, function: Any, batch: bool) -> None:
        from hostcall.calls import serving

        compiled = getattr(function, "ctypes", function)  # of a numba cfunc
        in_c = isinstance(compiled, ctypes._CFuncPtr)  # type: ignore[attr-defined]
        if batch and in_c:
            raise ValueError("batch=True is for Python functions of scalars")
        if in_c:
            _check_prototype(compiled, signature)
        elif not callable(function):
            raise TypeError(f"{function!r} is not a function")

        hashed = name_hash(name)
        self._names[hashed] = name
        calls = self.start().add(hashed, signature.code, batch)
        if in_c:
            _c_functions.append(function)
            calls.serve_with(ctypes.cast(compiled, ctypes.c_void_p).value or 0)
            return
        loop = serving.serve_batches if batch else serving.serve_singly
        thread = threading.Thread(
            target=loop, args=(calls, signature, function), name=f"hostcall-{name}", daemon=True
        )
        self._threads.append(thread)
        thread.start()

    def shared(
        self, device: LocalDevice, shape: int | Sequence[int], dtype: DTypeLike
    ) -> NDArray[Any]:
        """Makes an array that kernels may pass to host functions as a span."""
        import numpy

        size = numpy.dtype(dtype).itemsize * math.prod(numpy.broadcast_shapes(shape))
        memory = device.shared_memory(max(size, 1))
        self.start().share(memory.ctypes.data, size)
        self._arrays.append(memory)  # a kernel may have its address
        return memory[:size].view(dtype).reshape(shape)

    def wait(self, deadline: float) -> list[notes.CallFailure]:
        """Waits for posted calls, which the dispatcher bounds. Returns the causes of failures."""
        if self._dispatcher is None:
            return []
        while not self._dispatcher.idle():
            if time.monotonic() > deadline:
                raise TimeoutError
            time.sleep(0.0001)
        failures = self._dispatcher.take_failures().items()
        return [
            notes.CallFailure(site, self._describe(failure.cause), failure.posted)
            for site, failure in failures
        ]

    def stop(self) -> None:
        if self._dispatcher is not None:
            self._dispatcher.stop()
        # A thread that came back from native code during the interpreter's exit would abort it.
        for thread in self._threads:
            if thread is not threading.current_thread():
                thread.join(0.5)

    def release_arrays(self) -> None:
        self._arrays.clear()

    def _describe(self, cause: str | _native.Mismatch) -> str:
        if isinstance(cause, str):
            return cause
        called = Signature.from_code(cause.called)
        registered = Signature.from_code(cause.registered)
        return f"the call is {called}, and {self._names[cause.name]} is {registered}"


def _check_prototype(function: Any, signature: Signature) -> None:
    """Raises unless a C function's prototype, if it has one, fits the signature. A span is a
    pointer and a size_t."""
    import numpy

    if not ctypes.cast(function, ctypes.c_void_p).value:
        raise ValueError("the C function is a null pointer")
    if function.argtypes is None:
        return

    def name(kind: Any) -> str:
        if kind is None:
            return "void"
        pointer = kind in (ctypes.c_void_p, ctypes.c_char_p) or hasattr(kind, "contents")
        return "pointer" if pointer else numpy.dtype(kind).name

    wanted = [signature.result]
    for argument in signature.arguments:
        wanted += ["pointer", "uint64"] if argument.endswith("[]") else [argument]
    found = [name(kind) for kind in (function.restype, *function.argtypes)]
    if found != wanted:
        has, needs = (Signature(types[0], tuple(types[1:])) for types in (found, wanted))
        raise TypeError(f"the C function is {has}, and {signature} needs {needs}")
