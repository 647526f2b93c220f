"""Telling the interposer of each block in CuPy's pools. The program's Python may have no
hostcall."""

from __future__ import annotations

import contextlib
import ctypes
import threading
from collections.abc import Iterator
from typing import Any

_NAME = "hostcall"


@contextlib.contextmanager
def hooking(module: Any, interposer: Any) -> Iterator[None]:
    """For as long as `cupy.cuda.memory_hook` is being run. That keeps its hooks in a
    threading.local, and an array can be freed on any thread. So it is given one that has our hook
    for each thread that asks."""
    hook = _Hook(interposer)

    class WithOurHook(threading.local):
        def __getattr__(self, name: str) -> Any:
            if _NAME not in vars(self) and hasattr(module, "get_memory_hooks"):
                vars(self)[_NAME] = True
                module.get_memory_hooks()[_NAME] = hook
            return super().__getattribute__(name)

    original = threading.local
    threading.local = WithOurHook
    try:
        yield
    finally:
        threading.local = original
    with contextlib.suppress(Exception):  # its pool is then reported as not watched
        hooks = module.get_memory_hooks()
        needed = {name for name in vars(module.MemoryHook) if not name.startswith("_")}
        if _NAME in hooks and needed <= set(vars(_Hook)):
            interposer.hostcall_cupy_watched()
            return
        hooks.pop(_NAME, None)
    del WithOurHook.__getattr__


class _Hook:
    """As cupy.cuda.MemoryHook. `alloc` is the pool's own call of the driver."""

    name = _NAME

    def __init__(self, interposer: Any) -> None:
        self._grows = interposer.hostcall_cupy_grows
        self._taken = interposer.hostcall_cupy_taken
        self._given = interposer.hostcall_cupy_given
        self._taken.argtypes = (ctypes.c_int, ctypes.c_uint64, ctypes.c_uint64)
        self._given.argtypes = (ctypes.c_uint64,)

    def alloc_preprocess(self, **_: int) -> None:
        self._grows(1)

    def alloc_postprocess(self, **_: int) -> None:
        self._grows(0)

    def malloc_preprocess(self, **_: int) -> None:
        pass

    def malloc_postprocess(
        self, device_id: int = 0, mem_ptr: int = 0, mem_size: int = 0, **_: int
    ) -> None:
        self._taken(device_id, mem_ptr, mem_size)

    def free_preprocess(self, mem_ptr: int = 0, **_: int) -> None:
        self._given(mem_ptr)

    def free_postprocess(self, **_: int) -> None:
        pass
