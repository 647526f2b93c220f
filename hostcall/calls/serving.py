"""The loops that answer a host function's calls with Python. Each runs on the function's thread."""

from __future__ import annotations

import ctypes
import struct
import traceback
from collections.abc import Callable
from typing import Any

import numpy

from hostcall import _native
from hostcall.calls.signature import TYPES, Signature

_RAISED = struct.pack("2Q", 0, 3)  # an Answer of function.h
_STOPPED = (0, b"")  # what `take` then gives
_MAX_CAUSE = 4000
_LETTERS = dict(zip(TYPES, "x?bhiqBHIQfd", strict=True))


def _field(name: str) -> str:
    """A Value or an Answer of function.h: 16 bytes."""
    if name.endswith("[]"):
        return "QQ"
    return f"{_LETTERS[name]}{16 - struct.calcsize(_LETTERS[name])}x"


def serve_singly(
    calls: _native.Function, signature: Signature, function: Callable[..., Any]
) -> None:
    """Calls the function once for each thread's call, until it is stopped."""
    row = struct.Struct("<" + "".join(map(_field, signature.arguments)))
    answer = struct.Struct("<" + _field(signature.result))
    void = signature.result == "void"
    spans = signature.has_spans
    for count, data in iter(calls.take, _STOPPED):
        answers = [_RAISED] * count
        cause = ""
        for lane in range(count):
            if not calls.begin_call():
                break
            values = row.unpack_from(data, lane * row.size)
            try:
                result = function(*(_with_views(signature, values) if spans else values))
                answers[lane] = answer.pack() if void else _packed(answer, signature, result)
            except BaseException as error:  # the thread must outlive a sys.exit too
                cause = cause or _describe(error)
        calls.finish(b"".join(answers), cause)


def serve_batches(
    calls: _native.Function, signature: Signature, function: Callable[..., Any]
) -> None:
    """Calls the function with arrays of all the calls that are waiting, until it is stopped."""
    width = 16 * len(signature.arguments)
    for count, data in iter(calls.take, _STOPPED):
        answers = bytearray(16 * count)
        cause = ""
        try:
            if calls.begin_call():
                columns = enumerate(signature.arguments)
                result = function(
                    *(_column(data, count, t, 16 * i, width).copy() for i, t in columns)
                )
                if signature.result != "void":
                    _copy_result(result, _column(answers, count, signature.result, 0, 16))
        except BaseException as error:
            answers = bytearray(_RAISED * count)
            cause = _describe(error)
        calls.finish(bytes(answers), cause)


def _copy_result(result: Any, out: Any) -> None:
    """Casts between any integers, since an unsigned result is often computed in int64."""
    integers = numpy.asarray(result).dtype.kind in "iu" and out.dtype.kind in "iu"
    numpy.copyto(out, result, casting="unsafe" if integers else "same_kind")


def _column(data: Any, count: int, dtype: str, offset: int, stride: int) -> Any:
    return numpy.ndarray(count, dtype, data, offset, (stride,))


def _packed(answer: struct.Struct, signature: Signature, result: object) -> bytes:
    try:
        return answer.pack(result)
    except (struct.error, OverflowError):
        raise TypeError(f"it returned {result!r}, which is no {signature.result}") from None


def _with_views(signature: Signature, values: tuple[Any, ...]) -> list[Any]:
    """The arguments, with a numpy view for each span. The dispatcher has checked the spans."""
    rest = iter(values)
    arguments = []
    for name in signature.arguments:
        value = next(rest)
        if name.endswith("[]"):
            dtype = numpy.dtype(name[:-2])
            memory = (ctypes.c_char * (next(rest) * dtype.itemsize)).from_address(value or 1)
            value = numpy.frombuffer(memoryview(memory), dtype)
        arguments.append(value)
    return arguments


def _describe(error: BaseException) -> str:
    frames = error.__traceback__ and error.__traceback__.tb_next  # without the loop's own
    text = "".join(traceback.format_exception(type(error), error, frames)).strip()[-_MAX_CAUSE:]
    return text.encode(errors="backslashreplace").decode()
