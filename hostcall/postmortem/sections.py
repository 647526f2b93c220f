"""The sections of an ELF file that is only read. A dump can have a million, which would take
pyelftools minutes."""

from __future__ import annotations

import collections
import struct
from collections.abc import Iterator
from typing import Any, NamedTuple

Bytes = bytes | memoryview

_HEADER = struct.Struct("<6s12xH20xQ12xHH")
_SECTION = struct.Struct("<IIQQQQIIQQ")
_NVIDIA = 190
_IN_FIRST_SECTION = 0xFFFF


class BadDump(Exception):
    """A dump that cannot be read. The message says why."""


class Section(NamedTuple):
    """A section's header, and its number."""

    number: int
    name: int
    address: int
    offset: int
    size: int
    link: int  # in a dump, the table that it belongs to
    info: int  # and the row of that table
    entry_size: int

    @property
    def owner(self) -> tuple[int, int]:
        return self.link, self.info


class Sections:
    """A damaged file raises BadDump."""

    def __init__(self, data: Bytes) -> None:
        self._data = memoryview(data)
        magic, machine, table, count, names = _HEADER.unpack(self._slice(0, _HEADER.size))
        if magic != b"\x7fELF\2\1" or machine != _NVIDIA:
            raise BadDump("the core dump is of an unknown format")
        first = _SECTION.unpack(self._slice(table, _SECTION.size))
        self._table = self._slice(table, (count or first[5]) * _SECTION.size)
        self._names = first[6] if names == _IN_FIRST_SECTION else names
        self._numbers = collections.defaultdict[int, list[int]](list)
        for number, [kind] in enumerate(struct.iter_unpack("<4xI56x", self._table)):
            self._numbers[kind].append(number)

    def __getitem__(self, number: int) -> Section:
        if number * _SECTION.size >= len(self._table):
            raise BadDump("the core dump is damaged")
        name, _, _, address, offset, size, link, info, _, entry_size = _SECTION.unpack_from(
            self._table, number * _SECTION.size
        )
        return Section(number, name, address, offset, size, link, info, entry_size)

    def of_type(self, kind: int) -> Iterator[Section]:
        return map(self.__getitem__, self._numbers.get(kind, ()))

    def named(self, kind: int, name: bytes) -> Section | None:
        names = bytes(self.content(self[self._names]))
        return next((s for s in self.of_type(kind) if names.startswith(name + b"\0", s.name)), None)

    def content(self, section: Section) -> memoryview:
        return self._slice(section.offset, section.size)

    def rows(self, section: Section, form: struct.Struct) -> Iterator[tuple[Any, ...]]:
        """The start of each row, since later drivers add fields at the end."""
        content = self.content(section)
        if content and section.entry_size < form.size:
            raise BadDump("the core dump is from a driver that is too old")
        step = section.entry_size or 1
        return (form.unpack_from(content, at) for at in range(0, len(content) - step + 1, step))

    def _slice(self, start: int, size: int) -> memoryview:
        if start + size > len(self._data):
            raise BadDump("the core dump is cut short")
        return self._data[start : start + size]
