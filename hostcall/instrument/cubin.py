"""Editing a precompiled cubin. Nothing moves: a section that grows gets a new copy at the end of
the file."""

from collections.abc import Callable

from hostcall.instrument import elf
from hostcall.instrument.elf import HEADER, SECTION, SEGMENT, BadImage, Elf, Section, Symbol

_EXECUTABLE = 2
_MOST_SECTIONS = 0xFF00 - 2  # more need another numbering, and we may add two
_LOAD, _WRITABLE = 1, 2  # a segment's type, and a flag of it
_ALIGNMENT = 128


def elf_size(read: Callable[[int, int], bytes]) -> int:
    """The size of an ELF file that is known only by its start."""
    header = HEADER.unpack(read(0, HEADER.size))
    segments_at, sections_at, segments, count = header[5], header[6], header[10], header[12]
    if not count:
        raise BadImage("it has too many sections, or none")
    table = read(sections_at, count * SECTION.size)
    ends = [s[4] + s[5] for s in SECTION.iter_unpack(table) if s[1] == elf.PROGBITS]
    return int(max(segments_at + segments * SEGMENT.size, sections_at + len(table), *ends))


class Cubin(Elf):
    """A cubin and the changes made to it. A damaged one raises BadImage or a LookupError."""

    def __init__(self, data: bytes) -> None:
        self.data = bytearray(data)
        self.sections: list[Section] = []
        super().__init__(self.data)
        identity, kind, _, _, _, segments_at, _, flags, _, _, segments, _, count, _ = self.header
        if (version := identity[8]) not in (7, 8):
            raise BadImage(f"it is a cubin of an unknown version ({version})")
        if kind != _EXECUTABLE:
            raise BadImage("it has not been linked")
        if not 0 < count <= _MOST_SECTIONS:
            raise BadImage("it has too many sections, or none")
        self.architecture: int = (flags >> 8 if version == 8 else flags) & 0xFF
        self.sections = [*map(super().__getitem__, range(count))]
        self.names = self[self.names.number]
        table = self.slice(segments_at, segments * SEGMENT.size)
        self._segments = [*map(list, SEGMENT.iter_unpack(table))]

    def __getitem__(self, number: int) -> Section:
        """The same object each time, which can be changed."""
        return self.sections[number] if self.sections else super().__getitem__(number)

    def add_section(self, name: bytes, section: Section) -> Section:
        section.name = self.append(self.names, name + b"\0")
        section.number = len(self.sections)
        self.sections.append(section)
        return section

    def add_symbol(self, name: bytes, symbol: Symbol) -> None:
        position = self.append(self[self.symbol_table.link], name + b"\0")
        self.symbols.append(symbol._replace(name=position))
        self.append(self.symbol_table, elf.SYMBOL.pack(*self.symbols[-1]))

    def append(self, section: Section, added: bytes, alignment: int = 1) -> int:
        """Adds to a section's end, and returns where in the section that is."""
        old = b"".join([self.content(section), bytes(-section.size % alignment)])
        section.offset = self._add_to_file(old + added)
        section.size = len(old) + len(added)
        section.alignment = max(section.alignment, alignment)
        return len(old)

    def finish(self, variables: Section) -> bytes:
        """The file, with its writable segment at `variables`, the section of initial values."""
        zeroed = self.named(b".nv.global", elf.NOBITS)
        size = variables.size + -variables.size % _ALIGNMENT
        variables.offset = self._add_to_file(bytes(self.content(variables)).ljust(size, b"\0"))
        whole = size
        if zeroed:
            zeroed.offset = variables.offset + size
            whole += zeroed.size
        writable = [s for s in self._segments if s[0] == _LOAD and s[1] & _WRITABLE]
        if not writable:
            self._segments.append([_LOAD, _WRITABLE | 4, 0, 0, 0, 0, 0, 8])
        segment = (writable or self._segments)[-1]
        segment[2], segment[5], segment[6] = variables.offset, size, whole

        header = self.header
        rows = ([*vars(section).values()][:-1] for section in self.sections)
        header[6] = self._add_to_file(b"".join(SECTION.pack(*row) for row in rows))
        table_size = len(self._segments) * SEGMENT.size
        for segment in self._segments:
            if segment[2] == header[5]:  # it holds this table
                segment[2], segment[5], segment[6] = len(self.data), table_size, table_size
        header[5] = len(self.data)
        self.data += b"".join(SEGMENT.pack(*segment) for segment in self._segments)
        header[9], header[10], header[12] = SEGMENT.size, len(self._segments), len(self.sections)
        HEADER.pack_into(self.data, 0, *header)
        return bytes(self.data)

    def _add_to_file(self, content: bytes) -> int:
        self.data += bytes(-len(self.data) % _ALIGNMENT) + content
        return len(self.data) - len(content)
