"""Reading ELF files: cubins, the driver's core dumps and the user's programs. A dump can have a
million sections, so each header is unpacked only when it is asked for."""

import collections
import functools
import re
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

Bytes = bytes | bytearray | memoryview

MAGIC = b"\x7fELF"
PROGBITS, SYMTAB, RELA, NOBITS, REL, INFO = 1, 2, 4, 8, 9, 0x70000000  # types of sections
OBJECT, FUNCTION = 1, 2  # and of symbols
REGISTERS, STACK_SIZE = 0x2F, 0x12  # EIATTR_REGCOUNT and EIATTR_MIN_STACK_SIZE in nvdisasm

HEADER = struct.Struct("<16sHHIQQQIHHHHHH")
SECTION = struct.Struct("<IIQQQQIIQQ")
SEGMENT = struct.Struct("<IIQQQQQQ")
SYMBOL = struct.Struct("<IBBHQQ")
# Each has an offset, a kind and a symbol, and then in the second form what to add to that.
RELOCATIONS = {REL: struct.Struct("<QII"), RELA: struct.Struct("<QIIq")}
_ATTRIBUTE = struct.Struct("<BBH")
_SIZED = 4  # the format of an attribute whose 16-bit value is the size of what follows
_NVIDIA, _KERNEL = 190, 0x10  # its machine, and a bit of a symbol's `other`
_IN_FIRST_SECTION = 0xFFFF
_STRING = re.compile(rb"[^\0]*")


class BadImage(Exception):
    """An image that hostcall leaves as it is, or a dump that it cannot read. It says why."""


@dataclass
class Section:
    """A section's header, and its number."""

    name: int
    type: int
    flags: int
    address: int
    offset: int
    size: int
    link: int  # in a dump, the table that it belongs to
    info: int  # and the row of that table
    alignment: int
    entry_size: int
    number: int = 0

    @property
    def owner(self) -> tuple[int, int]:
        return self.link, self.info


class Symbol(NamedTuple):
    """An entry of the symbol table."""

    name: int
    info: int
    other: int
    section: int
    value: int
    size: int

    @property
    def is_function(self) -> bool:
        return self.info & 0xF == FUNCTION

    @property
    def is_kernel(self) -> bool:
        return self.is_function and bool(self.other & _KERNEL)


class Elf:
    """A damaged file raises BadImage, at first or as it is read. `subject` names it there."""

    def __init__(self, data: Bytes, subject: str = "it", any_machine: bool = False) -> None:
        self._data, self._subject = data, subject
        self.header = list(HEADER.unpack(self.slice(0, HEADER.size)))
        identity, _, machine, _, _, _, table, *_, count, names = self.header
        if not identity.startswith(MAGIC + b"\2\1") or not (any_machine or machine == _NVIDIA):
            raise self.error("of an unknown format")
        first = Section(*SECTION.unpack(self.slice(table, SECTION.size)))
        self._table = self.slice(table, (count or first.size) * SECTION.size)
        self.names = self[first.link if names == _IN_FIRST_SECTION else names]
        self._numbers = collections.defaultdict[int, list[int]](list)
        for number, [type] in enumerate(struct.iter_unpack("<4xI56x", self._table)):
            self._numbers[type].append(number)

    def __getitem__(self, number: int) -> Section:
        if (at := number * SECTION.size) >= len(self._table):
            raise self.error("damaged")
        section = Section(*SECTION.unpack_from(self._table, at))
        section.number = number
        return section

    def of_type(self, type: int) -> Iterator[Section]:
        return map(self.__getitem__, self._numbers.get(type, ()))

    def named(self, name: bytes, type: int = PROGBITS) -> Section | None:
        wanted = name + b"\0"
        for section in self.of_type(type):
            start = self.names.offset + section.name
            if self._data[start : start + len(wanted)] == wanted:
                return section
        return None

    def content(self, section: Section) -> Bytes:
        return self.slice(section.offset, section.size)

    def rows(self, section: Section, form: struct.Struct) -> Iterator[tuple[Any, ...]]:
        """The start of each row, since later drivers add fields at the end."""
        content, step = self.content(section), section.entry_size or 1
        if content and step < form.size:
            raise self.error("damaged, or from a driver that is too old")
        return (form.unpack_from(content, at) for at in range(0, len(content) - step + 1, step))

    def string(self, table: Section, position: int) -> bytes:
        start, end = table.offset + position, table.offset + table.size
        if not start < end <= len(self._data) or not (
            found := _STRING.match(self._data, start, end)
        ):
            raise self.error("damaged")
        return found[0]

    @functools.cached_property
    def symbol_table(self) -> Section:
        if not (table := next(self.of_type(SYMTAB), None)) or table.size % SYMBOL.size:
            raise self.error("damaged")
        return table

    @functools.cached_property
    def symbols(self) -> list[Symbol]:
        return [*map(Symbol._make, SYMBOL.iter_unpack(self.content(self.symbol_table)))]

    @property
    def symbol_names(self) -> bytes:
        """All of them, each between two zero bytes."""
        return bytes(self.content(self[self.symbol_table.link]))

    def name_of(self, symbol: Symbol) -> bytes:
        return self.string(self[self.symbol_table.link], symbol.name)

    def attributes(self, wanted: int) -> Iterator[int]:
        """Where the values of one kind of a cubin's attributes are: a symbol's index and a word.
        The format of `.nv.info` is NVIDIA's own."""
        info = self.named(b".nv.info", INFO)
        at, end = (info.offset, info.offset + info.size) if info else (0, 0)
        while at < end:
            format, kind, size = _ATTRIBUTE.unpack(self.slice(at, _ATTRIBUTE.size))
            at += _ATTRIBUTE.size
            if (format, kind, size) == (_SIZED, wanted, 8):
                yield at
            at += size if format == _SIZED else 0

    def slice(self, start: int, size: int) -> Bytes:
        if start + size > len(self._data):
            raise self.error("cut short")
        return self._data[start : start + size]

    def error(self, problem: str) -> BadImage:
        return BadImage(f"{self._subject} is {problem}")


def registers(cubin: bytes) -> dict[str, int]:
    """The registers that each kernel is launched with, which cover the functions that it calls.
    Before CUDA 12.9 the linker gives them to no log, but to the program's own standard error."""
    file = Elf(cubin)
    values = (struct.unpack_from("<II", cubin, at) for at in file.attributes(REGISTERS))
    counts = ((file.symbols[index], count) for index, count in values)
    return {file.name_of(symbol).decode(): count for symbol, count in counts if symbol.is_kernel}


def stack_sizes(cubin: bytes) -> list[int]:
    """In bytes, of each kernel with the functions that it calls."""
    return [struct.unpack_from("<4xI", cubin, at)[0] for at in Elf(cubin).attributes(STACK_SIZE)]
