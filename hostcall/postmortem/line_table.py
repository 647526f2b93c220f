"""DWARF line tables. NVIDIA's have an instruction of their own for inlined calls, which other
readers skip, and with it the user's line behind a library's."""

from __future__ import annotations

import bisect
import io
import posixpath
import struct
import zlib
from collections.abc import Iterator
from typing import Any, NamedTuple

from hostcall.instrument.elf import Elf
from hostcall.wording.text import decode

_COPY, _ADVANCE_PC, _ADVANCE_LINE, _SET_FILE = range(1, 5)
_CONST_ADD_PC, _FIXED_ADVANCE_PC = 8, 9
_END_SEQUENCE, _SET_ADDRESS, _INLINED_CALL, _SET_FUNCTION = 1, 2, 0x90, 0x91
_MOST_INLINED = 64
_COMPRESSED, _COMPRESSION_HEAD = 0x800, 24  # a flag of a section, and the bytes that it adds
_PATH, _FOLDER = 1, 2  # fields in the header of DWARF 5
_STRING, _LINE_STRING, _NUMBER = 0x08, 0x1F, 0x0F  # and their forms
_FORM_BYTES = {0x0B: 1, 0x05: 2, 0x1E: 16}


class Place(NamedTuple):
    """A source line. One that was inlined has its function's symbol, and the place of the call."""

    file: str
    line: int
    function: bytes
    caller: Place | None

    def chain(self) -> Iterator[Place]:
        """Innermost first."""
        place: Place | None = self
        for _ in range(_MOST_INLINED):
            if place:
                yield place
                place = place.caller


class LineTable:
    """Of a cubin that the driver has relocated. Damage raises one of several kinds of error."""

    def __init__(self, image: Elf) -> None:
        self._rows: list[tuple[int, Place | None]] = []  # None ends a function
        names = _section(image, b".debug_str")
        for stream in _units(image):
            self._rows += _Unit(stream, names).rows()
        self._rows.sort(key=lambda row: (row[0], row[1] is not None))

    def at(self, address: int) -> Place | None:
        after = bisect.bisect_right(self._rows, address, key=lambda row: row[0])
        place = self._rows[after - 1][1] if after else None
        return place if place and place.line > 0 else None


def first_files(program: Elf) -> Iterator[tuple[str, str]]:
    """The name of file 0, and the path of file 1, in each table of DWARF 5."""
    names = _Stream(_section(program, b".debug_line_str"))
    for stream in _units(program):
        if stream.integer(2) == 5:
            stream.read(11)
            stream.read(stream.integer(1) - 1)  # the numbers of the instructions' operands
            folders = [folder[_PATH] for folder in stream.entries(names)]
            if len(files := stream.entries(names)) > 1:
                folder = posixpath.join(folders[0], folders[files[1][_FOLDER]])
                yield files[0][_PATH], posixpath.join(folder, files[1][_PATH])


def _section(file: Elf, name: bytes) -> bytes:
    if not (section := file.named(name)):
        return b""
    content = bytes(file.content(section))
    return zlib.decompress(content[_COMPRESSION_HEAD:]) if section.flags & _COMPRESSED else content


def _units(file: Elf) -> Iterator[_Stream]:
    stream = _Stream(_section(file, b".debug_line"))
    while size := stream.integer(4):
        yield _Stream(stream.read(size))


class _Unit:
    """One table's header, and its program."""

    def __init__(self, stream: _Stream, names: bytes) -> None:
        self._stream = stream
        version, header_size = struct.unpack("<HI", stream.read(6))
        if not 2 <= version <= 4:
            raise ValueError(f"DWARF {version}")
        fields = struct.unpack("<BxbBB", stream.read(1) + stream.read(4 + (version == 4))[-4:])
        self._step, self._line_base, self._line_range, self._special = fields
        if not self._line_range:
            raise ValueError("no range of lines")
        self._operands = stream.read(self._special - 1).ljust(255, b"\0")
        directories = dict(enumerate(iter(stream.string, ""), 1))
        self._files = {}
        for number, name in enumerate(iter(stream.string, ""), 1):
            self._files[number] = posixpath.join(directories.get(stream.number(), ""), name)
            stream.number(), stream.number()
        names_start = stream.read(max(6 + header_size - stream.tell(), 0))[:4]
        self._names = names[int.from_bytes(names_start, "little") :]

    def rows(self) -> Iterator[tuple[int, Place | None]]:
        while self._stream.tell() < len(self._stream.getbuffer()):
            rows = [*self._sequence()]
            if rows and rows[0][0]:  # a function that has not been loaded is at zero
                yield from rows

    def _sequence(self) -> Iterator[tuple[int, Place | None]]:
        address, file, line, function = 0, 1, 1, b""
        caller = None
        places: list[Place] = []
        while code := self._stream.read(1):
            adds_row = code[0] == _COPY or code[0] >= self._special
            if code[0] >= self._special:
                steps, lines = divmod(code[0] - self._special, self._line_range)
                address += steps * self._step
                line += self._line_base + lines
            elif code[0] == _ADVANCE_PC:
                address += self._stream.number() * self._step
            elif code[0] == _ADVANCE_LINE:
                line += self._stream.number(signed=True)
            elif code[0] == _SET_FILE:
                file = self._stream.number()
            elif code[0] == _CONST_ADD_PC:
                address += (255 - self._special) // self._line_range * self._step
            elif code[0] == _FIXED_ADVANCE_PC:
                address += self._stream.integer(2)
            elif code[0]:
                for _ in range(self._operands[code[0] - 1]):
                    self._stream.number()
            else:
                end = self._stream.number() + self._stream.tell()
                extended = self._stream.integer(1)
                if extended == _END_SEQUENCE:
                    yield address % 2**64, None
                    return
                if extended == _SET_ADDRESS:
                    address = self._stream.integer(8)
                elif extended == _INLINED_CALL:  # it names the call's row, counted from 1
                    row = self._stream.number()
                    caller = places[row - 1] if 0 < row <= len(places) else None
                if extended in (_INLINED_CALL, _SET_FUNCTION):
                    function = self._names[self._stream.number() :][:4096].partition(b"\0")[0]
                self._stream.seek(min(max(end, self._stream.tell()), 2**40))
            if adds_row:
                name = self._files.get(file, "?")
                places.append(Place(name, line, function if caller else b"", caller))
                yield address % 2**64, places[-1]


class _Stream(io.BytesIO):
    """Reads DWARF's kinds of value."""

    def entries(self, names: _Stream) -> list[dict[int, Any]]:
        """The folders or the files of DWARF 5, which begin with their fields and forms."""
        forms = {self.number(): self.number() for _ in range(self.integer(1))}
        count = min(self.number(), len(self.getvalue()))
        return [
            {key: self._value(form, names) for key, form in forms.items()} for _ in range(count)
        ]

    def _value(self, form: int, names: _Stream) -> str | int:
        if form == _LINE_STRING:
            names.seek(self.integer(4))
            return names.string()
        if form == _STRING:
            return self.string()
        return self.number() if form == _NUMBER else self.integer(_FORM_BYTES[form])

    def string(self) -> str:
        return decode(b"".join(iter(lambda: self.read(1).strip(b"\0"), b"")))

    def integer(self, size: int) -> int:
        return int.from_bytes(self.read(size), "little")

    def number(self, signed: bool = False) -> int:
        """LEB128."""
        value = 0
        for shift in range(0, 70, 7):
            byte = self.integer(1)
            value |= (byte & 0x7F) << shift
            if byte < 0x80:
                return value - (byte >> 6 << shift + 7) * signed
        raise ValueError("a number that is too long")
