"""A kernel of Numba's again, with a line table. That takes its Python function and all that it
names, so it is done in the program itself."""

from __future__ import annotations

import contextlib
import importlib
import sys
import time
import weakref
from collections.abc import Iterator
from typing import Any

from hostcall.wire.jobs import recompiling

dispatchers = weakref.WeakSet[Any]()  # that have a kernel


class _Late(BaseException):
    """Numba catches any Exception as it infers types."""


def compile_again(wanted: recompiling.Wanted, deadline: float) -> bytes:
    for dispatcher in [*dispatchers]:
        for kernel in [*dispatcher.overloads.values()]:
            if getattr(kernel, "entry_name", None) != wanted.symbol:
                continue
            for capability, cubin in [*kernel.library._cubin_cache.items()]:
                if recompiling.digest(cubin.code) == wanted.digest:
                    with _until(deadline):
                        return _compiled(dispatcher, kernel, capability)
    return b""


def _compiled(dispatcher: Any, kernel: Any, capability: tuple[Any, ...]) -> bytes:
    """As Numba's `_Kernel` does it, which would ask the driver for the device."""
    numba = importlib.import_module("numba.cuda.dispatcher")
    first, options = kernel.library, dispatcher.targetoptions
    result = numba.compile_cuda(
        dispatcher.py_func,
        numba.types.void,
        kernel.argument_types,
        lineinfo=True,
        forceinline=options.get("forceinline", False),
        fastmath=options.get("fastmath", False),
        nvvm_options=first._nvvm_options,
        cc=capability[:2],
        max_registers=first._max_registers,
        lto=first._lto,
    )
    library, name = result.library, result.fndesc.llvm_func_name
    numba.kernel_fixup(function := library.get_function(name), False)
    numba.nvvm.set_launch_bounds(function, options.get("launch_bounds"))
    # Each compilation's symbol has a number of its own.
    library._llvm_strs = [text.replace(name, kernel.entry_name) for text in library.llvm_strs]
    library._linking_files |= first._linking_files
    library.needs_cudadevrt = first.needs_cudadevrt
    return bytes(library.get_cubin(capability).code)


@contextlib.contextmanager
def _until(deadline: float) -> Iterator[None]:
    """Leaves the block at this thread's first call of Python code after that."""

    def check(*_: object) -> None:
        if time.monotonic() > deadline:
            raise _Late

    before = sys.gettrace()
    with contextlib.suppress(_Late):
        sys.settrace(check)
        try:
            yield
        finally:
            sys.settrace(before)
