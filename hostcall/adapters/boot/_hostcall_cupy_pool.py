"""Telling the interposer of each block in CuPy's pools. The program's Python may have no
hostcall."""

from __future__ import annotations

import contextlib
import ctypes
import itertools
import threading
import types
from collections.abc import Iterator
from typing import Any

_NAME = "hostcall"


@contextlib.contextmanager
def hooking(module: Any, interposer: Any) -> Iterator[None]:
    """For as long as `cupy.cuda.memory_hook` is being run. That keeps its hooks in a
    threading.local, and an array can be freed on any thread. So it is given one that has our hook
    for each thread that asks."""
    try:
        hook = _hook(interposer)
    except AttributeError:  # it is not CPython
        yield
        return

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
        if _NAME in hooks and needed <= set(vars(hook)):
            interposer.hostcall_cupy_watched()
            return
        hooks.pop(_NAME, None)
    del WithOurHook.__getattr__


def _hook(interposer: Any) -> Any:
    """As cupy.cuda.MemoryHook, with the methods that the interposer defines."""
    definition, function_of = interposer["hostcall_cupy_method"], interposer["PyCFunction_NewEx"]
    definition.restype, function_of.restype = ctypes.c_void_p, ctypes.py_object
    function_of.argtypes = (ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)
    definitions = itertools.takewhile(bool, map(definition, itertools.count()))
    methods = (function_of(each, None, None) for each in definitions)
    return types.SimpleNamespace(name=_NAME, **{method.__name__: method for method in methods})
