"""Compiling a kernel again with a line table, once it has faulted. To have that table from the
start would slow each compilation, and miss all that the framework has in its cache."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable

import msgspec

from hostcall.adapters.boot import _hostcall_answers
from hostcall.core import interposer
from hostcall.wire.jobs.recompiling import Request, Wanted

# It takes a deadline too, and gives nothing for a kernel that is not its framework's. It runs on a
# thread of the interposer's, and must call no driver, print nothing and write to no cache.
Compiler = Callable[[Wanted, float], bytes]

_compilers: list[Compiler] = []


def offer(compiler: Compiler) -> None:
    if interposer.library():
        _compilers.append(compiler)
        _hostcall_answers.offer("hostcall_set_recompiler", _answer)


def _answer(question: bytes) -> bytes:
    request = msgspec.json.decode(question, type=Request)
    deadline = time.monotonic() + request.seconds
    return msgspec.msgpack.encode([_compiled(each, deadline) for each in request.kernels])


def _compiled(kernel: Wanted, deadline: float) -> bytes:
    for compiler in _compilers:
        with contextlib.suppress(Exception):
            if time.monotonic() < deadline and (cubin := compiler(kernel, deadline)):
                return cubin
    return b""
