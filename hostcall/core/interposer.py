"""The interposer, as Python code in the program that it was preloaded into sees it."""

import ctypes
import functools
from collections.abc import Iterable

import msgspec

from hostcall.source_files.declarations import Declaration


@functools.cache
def library() -> ctypes.CDLL | None:
    """None unless it watches this process."""
    program = ctypes.CDLL(None)
    return program if getattr(program, "hostcall_intercepting", bool)() else None


def adopt(framework: str, module: int, anchor: int = 0) -> bool:
    """Has the companion connect a recompiled module of the current context, or a unit of one."""
    found = library()
    words = (ctypes.c_uint64(module), ctypes.c_uint64(anchor))
    return bool(found and found.hostcall_adopt(framework.encode(), *words))


def declare(declarations: Iterable[Declaration]) -> None:
    """Leaves kernels' parameters with it, for the companion to name a failed launch's arguments."""
    for each in declarations:
        leave(each.kernel, each)


def leave(key: str, fact: object) -> None:
    """For the companion to ask for after a fault, with all the others under that key."""
    if found := library():
        found.hostcall_declare(key.encode(), msgspec.json.encode(fact))


def share(context: int) -> None:
    """Says that a job of the program's own has kernels in that context."""
    if found := library():
        found.hostcall_share(ctypes.c_uint64(context))


def close() -> None:
    """Ends the companion's jobs."""
    if found := library():
        found.hostcall_close()
