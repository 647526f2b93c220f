"""The loops that answer a host function's calls with Python. Each runs on the function's thread."""

import ctypes
import struct
import traceback
from collections.abc import Callable
from typing import Any

import numpy

from hostcall import _native
from hostcall.calls.signature import TYPES, Signature

_STOPPED = (0, b"")  # what `take` then gives
_MAX_CAUSE = 4000
_LETTERS = dict(zip(TYPES, "x?bhiqBHIQfd", strict=True))


def _field(name: str) -> str:
    """An argument or a result, as the words of function.h."""
    if name.endswith("[]"):
        return "QQ"
    return f"{_LETTERS[name]}{8 - struct.calcsize(_LETTERS[name])}x"


def serve_singly(
    calls: _native.Function, signature: Signature, function: Callable[..., Any]
) -> None:
    """Calls the function once for each thread's call, until it is stopped."""
    row = struct.Struct("<" + "".join(map(_field, signature.arguments)))
    answer = struct.Struct("<" + _field(signature.result))
    void = signature.result == "void"
    spans = signature.has_spans
    for count, data in iter(calls.take, _STOPPED):
        results, raised = bytearray(8 * count), bytearray(count)
        cause = ""
        for lane in range(count):
            if not calls.begin_call():
                break
            values = row.unpack_from(data, lane * row.size)
            try:
                result = function(*(_with_views(signature, values) if spans else values))
                if not void:
                    _pack(answer, signature, result, results, 8 * lane)
            except BaseException as error:  # the thread must outlive a sys.exit too
                raised[lane] = True
                cause = cause or _describe(error)
        calls.finish(results, raised, cause)


def serve_batches(
    calls: _native.Function, signature: Signature, function: Callable[..., Any]
) -> None:
    """Calls the function with arrays of all the calls that are waiting, until it is stopped."""
    width = 8 * len(signature.arguments)
    for count, data in iter(calls.take, _STOPPED):
        results, raised = bytearray(8 * count), bytearray(count)
        cause = ""
        try:
            if calls.begin_call():
                columns = enumerate(signature.arguments)
                result = function(
                    *(_column(data, count, t, 8 * i, width).copy() for i, t in columns)
                )
                if signature.result != "void":
                    _copy_result(result, _column(results, count, signature.result, 0, 8))
        except BaseException as error:
            results, raised = bytearray(8 * count), bytearray(b"\1" * count)
            cause = _describe(error)
        calls.finish(results, raised, cause)


def _copy_result(result: Any, out: Any) -> None:
    """Casts between any integers, since an unsigned result is often computed in int64."""
    integers = numpy.asarray(result).dtype.kind in "iu" and out.dtype.kind in "iu"
    numpy.copyto(out, result, casting="unsafe" if integers else "same_kind")


def _column(data: Any, count: int, dtype: str, offset: int, stride: int) -> Any:
    return numpy.ndarray(count, dtype, data, offset, (stride,))


def _pack(
    answer: struct.Struct, signature: Signature, result: object, into: bytearray, at: int
) -> None:
    try:
        answer.pack_into(into, at, result)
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
