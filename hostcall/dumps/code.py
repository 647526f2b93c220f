"""What an address of device code stands for, by the images in a dump."""

from __future__ import annotations

import contextlib
import functools
import struct
from collections.abc import Iterable
from typing import NamedTuple

from hostcall.dumps.line_table import LineTable
from hostcall.dumps.sections import BadDump, Sections
from hostcall.instrument.sites import kernel_name
from hostcall.stacks import Frame
from hostcall.text import decode

_SYMBOL = struct.Struct("<IBBHQQ")
_PROGBITS, _SYMTAB = 1, 2
_FUNCTION, _KERNEL = 2, 0x10
_LOWEST_ADDRESS = 1 << 24  # below it is an offset in code that has not been loaded
_KERNEL_CHARACTERS, _MOST_CHARACTERS = 1000, 500


class _Function(NamedTuple):
    """A function that is loaded. One that only its kernel calls lies inside that kernel."""

    start: int
    size: int
    symbol: bytes
    is_kernel: bool
    image: Sections


class Code:
    """The functions that were loaded, and their line tables."""

    def __init__(self, images: Iterable[memoryview]) -> None:
        self._functions: list[_Function] = []
        self._holding = functools.cache(self._find_holding)
        self._lines = functools.cache(_lines_of)
        for image in images:
            with contextlib.suppress(BadDump):  # the others may have what is wanted
                self._functions += _functions_of(Sections(image))

    def has(self, address: int) -> bool:
        return bool(self._holding(address))

    def kernel_at(self, address: int) -> str | None:
        found = next((each for each in self._holding(address) if each.is_kernel), None)
        return _name(found.symbol)[:_KERNEL_CHARACTERS] if found else None

    def frames_at(self, address: int) -> list[Frame]:
        """Innermost first. With no line table there is one, whose file is the offset."""
        if not (holding := self._holding(address)):
            return []
        function = holding[0]
        name = _name(function.symbol)[:_MOST_CHARACTERS]
        table = self._lines(function.image)
        if not (place := table and table.at(address)):
            return [Frame(f"+{address - function.start:#x}", None, name)]
        return [
            Frame(
                each.file[-_MOST_CHARACTERS:],
                each.line % 2**31,
                _name(each.function)[:_MOST_CHARACTERS] if each.function else name,
            )
            for each in place.chain()
        ]

    def _find_holding(self, address: int) -> list[_Function]:
        """Smallest first."""
        holding = [each for each in self._functions if 0 <= address - each.start < each.size]
        return sorted(holding, key=lambda each: each.size)


def _name(symbol: bytes) -> str:
    own = symbol.rpartition(b"$")[2] if symbol.startswith(b"$") else symbol  # $kernel$function
    return kernel_name(decode(own)) or "?"


def _functions_of(image: Sections) -> Iterable[_Function]:
    for table in list(image.of_type(_SYMTAB))[:1]:
        names = bytes(image.content(image[table.link]))
        for name, info, other, _, start, size in image.rows(table, _SYMBOL):
            if info & 0xF == _FUNCTION and size and start >= _LOWEST_ADDRESS:
                symbol = names[name : name + 4096].partition(b"\0")[0]
                yield _Function(start, size, symbol, bool(other & _KERNEL), image)


def _lines_of(image: Sections) -> LineTable | None:
    with contextlib.suppress(BadDump, ValueError, struct.error):
        if table := image.named(_PROGBITS, b".debug_line"):
            names = image.named(_PROGBITS, b".debug_str")
            return LineTable(
                bytes(image.content(table)), bytes(image.content(names)) if names else b""
            )
    return None
