"""Editing a precompiled cubin. pyelftools cannot write, and takes seconds over a large one's
tables.

Nothing moves: a section that grows gets a new copy at the end of the file.
"""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

PROGBITS, SYMTAB, RELA, NOBITS, REL = 1, 2, 4, 8, 9  # types of sections
OBJECT, FUNCTION = 1, 2  # and of symbols

_HEADER = struct.Struct("<16sHHIQQQIHHHHHH")
_SECTION = struct.Struct("<IIQQQQIIQQ")
_SEGMENT = struct.Struct("<IIQQQQQQ")
_SYMBOL = struct.Struct("<IBBHQQ")
_EXECUTABLE, _NVIDIA = 2, 190
_MOST_SECTIONS = 0xFF00 - 2  # more need another numbering, and we may add two
_LOAD, _WRITABLE = 1, 2  # a segment's type, and a flag of it
_ALIGNMENT = 128


class BadImage(Exception):
    """An image that hostcall leaves as it is. The message says why."""


@dataclass
class Section:
    """An ELF section's header."""

    name: int
    type: int
    flags: int
    address: int
    offset: int
    size: int
    link: int
    info: int
    alignment: int
    entry_size: int


class Symbol(NamedTuple):
    """An entry of the symbol table."""

    name: int
    info: int
    other: int
    section: int
    value: int
    size: int


def elf_size(read: Callable[[int, int], bytes]) -> int:
    """The size of an ELF file that is known only by its start."""
    header = _HEADER.unpack(read(0, _HEADER.size))
    segments_at, sections_at, segments, count = header[5], header[6], header[10], header[12]
    if not count:
        raise BadImage("it has too many sections, or none")
    table = read(sections_at, count * _SECTION.size)
    ends = [s[4] + s[5] for s in _SECTION.iter_unpack(table) if s[1] == PROGBITS]
    return int(max(segments_at + segments * _SEGMENT.size, sections_at + len(table), *ends))


class Cubin:
    """A cubin and the changes made to it. A damaged one raises BadImage or a LookupError."""

    def __init__(self, data: bytes) -> None:
        self.data = bytearray(data)
        self._header = header = list(_HEADER.unpack(self._slice(0, _HEADER.size)))
        identity, kind, machine, _, _, segments_at, sections_at, flags, *_ = header
        segments, count, names = header[10], header[12], header[13]
        version = identity[8]
        if identity[4:6] != b"\2\1" or machine != _NVIDIA or version not in (7, 8):
            raise BadImage(f"it is a cubin of an unknown version ({version})")
        if kind != _EXECUTABLE:
            raise BadImage("it has not been linked")
        if not 0 < count <= _MOST_SECTIONS:
            raise BadImage("it has too many sections, or none")
        self.architecture: int = (flags >> 8 if version == 8 else flags) & 0xFF
        table = self._slice(sections_at, count * _SECTION.size)
        self.sections = [Section(*fields) for fields in _SECTION.iter_unpack(table)]
        table = self._slice(segments_at, segments * _SEGMENT.size)
        self._segments = [list(fields) for fields in _SEGMENT.iter_unpack(table)]
        self._section_names = self.sections[names]
        self.symbol_table = [s.type for s in self.sections].index(SYMTAB)
        self._symbol_names = self.sections[self.sections[self.symbol_table].link]
        table = self.content(self.sections[self.symbol_table])
        self.symbols = [*map(Symbol._make, _SYMBOL.iter_unpack(table))]

    def content(self, section: Section) -> bytes:
        return self._slice(section.offset, section.size)

    def name_of(self, item: Section | Symbol) -> bytes:
        names = self._section_names if isinstance(item, Section) else self._symbol_names
        start = names.offset + item.name
        return bytes(self.data[start : self.data.index(0, start, names.offset + names.size)])

    def find(self, name: bytes, type: int) -> int | None:
        """The index of a section."""
        found = enumerate(self.sections)
        return next((i for i, s in found if s.type == type and self.name_of(s) == name), None)

    def records(self, section: Section, form: struct.Struct) -> Iterator[tuple[int, tuple]]:  # type: ignore[type-arg]
        """Each record of a table, and its position in `data`."""
        positions = range(section.offset, section.offset + section.size, form.size)
        return zip(positions, form.iter_unpack(self.content(section)), strict=True)

    def add_section(self, name: bytes, section: Section) -> int:
        section.name = self.append(self._section_names, name + b"\0")
        self.sections.append(section)
        return len(self.sections) - 1

    def add_symbol(self, name: bytes, symbol: Symbol) -> int:
        self.symbols.append(symbol._replace(name=self.append(self._symbol_names, name + b"\0")))
        self.append(self.sections[self.symbol_table], _SYMBOL.pack(*self.symbols[-1]))
        return len(self.symbols) - 1

    def append(self, section: Section, added: bytes, alignment: int = 1) -> int:
        """Adds to a section's end, and returns where in the section that is."""
        old = self.content(section)
        old += bytes(-len(old) % alignment)
        section.offset = self._add_to_file(old + added)
        section.size = len(old) + len(added)
        section.alignment = max(section.alignment, alignment)
        return len(old)

    def finish(self, variables: Section) -> bytes:
        """The file, with its writable segment at `variables`, the section of initial values."""
        zeroed = self.find(b".nv.global", NOBITS)
        size = variables.size + -variables.size % _ALIGNMENT
        variables.offset = self._add_to_file(self.content(variables).ljust(size, b"\0"))
        whole = size
        if zeroed is not None:
            self.sections[zeroed].offset = variables.offset + size
            whole += self.sections[zeroed].size
        writable = [s for s in self._segments if s[0] == _LOAD and s[1] & _WRITABLE]
        if not writable:
            self._segments.append([_LOAD, _WRITABLE | 4, 0, 0, 0, 0, 0, 8])
        segment = (writable or self._segments)[-1]
        segment[2], segment[5], segment[6] = variables.offset, size, whole

        header = self._header
        header[6] = self._add_to_file(
            b"".join(_SECTION.pack(*vars(s).values()) for s in self.sections)
        )
        table_size = len(self._segments) * _SEGMENT.size
        for segment in self._segments:
            if segment[2] == header[5]:  # it holds this table
                segment[2], segment[5], segment[6] = len(self.data), table_size, table_size
        header[5] = len(self.data)
        self.data += b"".join(_SEGMENT.pack(*segment) for segment in self._segments)
        header[9], header[10], header[12] = _SEGMENT.size, len(self._segments), len(self.sections)
        _HEADER.pack_into(self.data, 0, *header)
        return bytes(self.data)

    def _add_to_file(self, content: bytes) -> int:
        self.data += bytes(-len(self.data) % _ALIGNMENT) + content
        return len(self.data) - len(content)

    def _slice(self, start: int, size: int) -> bytes:
        if start + size > len(self.data):
            raise BadImage("it is damaged")
        return bytes(self.data[start : start + size])
