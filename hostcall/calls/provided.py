"""Host functions that belong to no one job: those of `hostcall.function`, and of the files that
`hostcall run --functions` names."""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import gc
import io
import os
import sys
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from hostcall.calls.signature import Signature, name_hash
from hostcall.errors import HostcallError

T = TypeVar("T")

_LIST = "hostcall_functions"
_LINE_BUFFERED = 1


class Provided(NamedTuple):
    """The arguments of Functions.register."""

    name: str
    signature: Signature
    function: Any
    batch: bool


functions: list[Provided] = []
on_added: list[Callable[[Provided], None]] = []
_loaded: dict[str, str | None] = {}  # with what was wrong


def decorator(
    signature: str, name: str | None, batch: bool, register: Callable[[Provided], None]
) -> Callable[[T], T]:
    parsed = Signature.parse(signature)

    def decorate(given: T) -> T:
        if not (chosen := name or getattr(given, "__name__", None)):
            raise ValueError("the function has no name of its own: give it one with name=")
        if batch and parsed.has_spans:
            raise ValueError(f"{chosen} has a span, and batch=True is for functions of scalars")
        register(Provided(chosen, parsed, given, batch))
        return given

    return decorate


def add(function: Provided) -> None:
    name_hash(function.name)
    functions.append(function)
    for callback in on_added:
        callback(function)


def load(path: str) -> None:
    """Adds a file's functions, once. Raises HostcallError."""
    if path not in _loaded:
        _loaded[path] = None
        before = len(functions)
        try:
            _load_python(path) if path.lower().endswith(".py") else _load_library(path)
            if len(functions) == before:
                raise ValueError("it has none: mark each with @hostcall.function(SIGNATURE)")
        except (Exception, SystemExit) as error:
            _loaded[path] = f"{type(error).__name__}: {error}"
    if _loaded[path]:
        raise HostcallError(f"the host functions of {path}: {_loaded[path]}")


def finish() -> None:
    """What the files' code expects of its process's exit, for a companion, which has none."""
    if not _loaded:
        return
    atexit._run_exitfuncs()
    for each in gc.get_objects():
        with contextlib.suppress(Exception):
            if isinstance(each, io.TextIOWrapper | io.BufferedWriter | io.BufferedRandom):
                each.flush()
    ctypes.CDLL(None).fflush(None)


def _load_python(path: str) -> None:
    module = sys.modules[_LIST] = types.ModuleType(_LIST)
    module.__file__ = path
    sys.path.append(os.path.dirname(path))  # as for a script
    exec(compile(Path(path).read_bytes(), path, "exec"), vars(module))


def _load_library(path: str) -> None:
    library = ctypes.CDLL(path)
    if not hasattr(library, _LIST):
        raise ValueError(f'it lacks extern "C" const char {_LIST}[] = "name: signature; ..."')
    listed = ctypes.string_at(ctypes.addressof(ctypes.c_char.in_dll(library, _LIST))).decode()
    for entry in filter(str.strip, listed.replace("\n", ";").split(";")):
        name, _, signature = map(str.strip, entry.partition(":"))
        add(Provided(name, Signature.parse(signature), library[name], False))
    c = ctypes.CDLL(None)  # so that what they print comes out in its turn
    c.setvbuf(ctypes.c_void_p.in_dll(c, "stdout"), None, _LINE_BUFFERED, 0)
