"""The structures of the C++ headers, which are their one definition. native/layout_bindings.cpp
exports them. A field that has been renamed or moved there raises here, on import."""

import struct
from collections.abc import Iterable
from typing import NamedTuple

from hostcall import _native

_INTEGERS = {1: "B", 2: "H", 4: "I", 8: "Q"}
_MOST_UNPACKED = 12


class Field(NamedTuple):
    """Where a field is. Unless it is an array, it is its own one item."""

    offset: int
    size: int
    item_size: int

    @property
    def items(self) -> int:
        return self.size // self.item_size


def fields_of(name: str) -> dict[str, Field]:
    return {key: Field(*place) for key, place in _native.STRUCTS[name][1].items()}


def struct_of(name: str, wanted: Iterable[str], until: str | None = None) -> struct.Struct:
    """Gives the fields that are wanted, of the whole structure or of the part before `until`. A
    short array gives each of its integers. A long one gives bytes, as a structure does."""
    size, fields = _native.STRUCTS[name]
    format, at = "<", 0
    for field in (Field(*fields[key]) for key in wanted):
        code = field.items <= _MOST_UNPACKED and _INTEGERS.get(field.item_size)
        format += f"{field.offset - at}x" + (code * field.items if code else f"{field.size}s")
        at = field.offset + field.size
    return struct.Struct(f"{format}{(fields[until][0] if until else size) - at}x")
