"""Checking a launch's shape and arguments, and laying the arguments out for the kernel."""

import ctypes
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy

from hostcall.compile.program import Parameter
from hostcall.devices.device import Dimensions
from hostcall.wording.text import counted

_MAX_GRID = (2**31 - 1, 65535, 65535)
_MAX_BLOCK = (1024, 1024, 64)
_MAX_THREADS = 1024
_ALIGNMENT = 64


def check_shape(grid: object, block: object) -> tuple[Dimensions, Dimensions]:
    shape = _dimensions("grid", grid, _MAX_GRID), _dimensions("block", block, _MAX_BLOCK)
    if math.prod(shape[1]) > _MAX_THREADS:
        raise ValueError(f"block {block} has more than {_MAX_THREADS} threads")
    return shape


def _dimensions(name: str, sizes: Any, limits: Dimensions) -> Dimensions:
    try:
        given = [operator.index(size) for size in sizes]
    except TypeError:
        given = []
    if not 1 <= len(given) <= 3:
        raise TypeError(f"{name} must be a tuple of one to three integers, not {sizes!r}")
    x, y, z = (*given, 1, 1)[:3]
    if not (0 < x <= limits[0] and 0 < y <= limits[1] and 0 < z <= limits[2]):
        raise ValueError(f"{name} {sizes} must be from (1, 1, 1) to {limits}")
    return x, y, z


def pack(
    kernel: str,
    parameters: Sequence[Parameter],
    arguments: object,
    address_of: Callable[[object], int | None],
) -> list[bytes]:
    if not isinstance(arguments, tuple | list):
        raise TypeError(f"the arguments of {kernel} must be a tuple, such as (x,)")
    if len(arguments) != len(parameters):
        wanted = counted(len(parameters), "argument")
        raise TypeError(f"{kernel} takes {wanted}, and was given {len(arguments)}")
    packed = []
    for number, (parameter, value) in enumerate(zip(parameters, arguments, strict=True), 1):
        try:
            packed.append(_pack_one(parameter, value, address_of))
        except TypeError as error:
            raise TypeError(f"argument {number} of {kernel}: {error}") from None
    return packed


def _pack_one(
    parameter: Parameter, value: Any, address_of: Callable[[object], int | None]
) -> bytes:
    size = parameter.size
    kind = parameter.kind
    if kind == "struct" and isinstance(value, numpy.ndarray) and value.nbytes == size:
        return value.tobytes()
    if isinstance(value, numpy.generic):
        data = value.tobytes()
        given = str(value.dtype)
        fits = kind in ("struct", "any") or (kind == "float") == (value.dtype.kind == "f")
    elif isinstance(value, int | float):
        # A Python number has no width, so it takes the parameter's.
        if kind == "float" or (kind == "any" and isinstance(value, float) and size > 1):
            return numpy.array(value, f"f{size}").tobytes()
        if isinstance(value, float) or kind == "struct":
            raise TypeError(f"{_describe(parameter)} is wanted, not {value!r}")
        if not -(1 << size * 8 - 1) <= value < 1 << size * 8:
            raise TypeError(f"{value} does not fit in {counted(size, 'byte')}")
        return value.to_bytes(size, "little", signed=value < 0)
    else:
        address = 0 if value is None else address_of(value)
        data = (address or 0).to_bytes(8, "little")
        given = type(value).__name__
        fits = address is not None and kind != "float"
    if not fits or len(data) != size:
        raise TypeError(f"{_describe(parameter)} is wanted, not {given}")
    return data


def _describe(parameter: Parameter) -> str:
    noun = {"integer": "an integer", "float": "a float", "struct": "a struct", "any": "a value"}
    pointer = " or an array" if parameter == Parameter(8, "integer") else ""
    return f"{noun[parameter.kind]} of {counted(parameter.size, 'byte')}{pointer}"


class ArgumentTable:
    """The `void**` that a launch takes. It is valid while this object lives."""

    def __init__(self, arguments: Sequence[bytes]) -> None:
        slots = [a + bytes(-len(a) % _ALIGNMENT) for a in arguments]
        data = b"".join(slots)
        self._values = ctypes.create_string_buffer(len(data) + _ALIGNMENT)
        at = -(-ctypes.addressof(self._values) // _ALIGNMENT) * _ALIGNMENT
        ctypes.memmove(at, data, len(data))
        self._pointers = (ctypes.c_void_p * (len(slots) + 1))()
        for index, slot in enumerate(slots):
            self._pointers[index] = at
            at += len(slot)
        self.address = ctypes.addressof(self._pointers)
