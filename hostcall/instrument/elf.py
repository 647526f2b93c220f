"""Reading a linked cubin's registers. Before CUDA 12.9, the linker gives them to no log: it prints
them on the program's own standard error."""

from __future__ import annotations

import struct
from collections.abc import Iterator

_SECTION = struct.Struct("<I20xQQ24x")  # name, offset, size
_SYMBOL = struct.Struct("<IxB18x")  # name, st_other
_ENTRY = 0x10  # in st_other, for a kernel
_SIZED = 4  # the format of an attribute whose 16-bit value is the size of what follows
_REGISTERS = 0x2F  # EIATTR_REGCOUNT, as nvdisasm names it: a symbol's index, and its count


def registers(cubin: bytes) -> dict[str, int]:
    """What each kernel is launched with, which covers the functions that it calls."""
    sections = _sections(cubin)
    counts = {}
    for index, count in map(struct.Struct("<II").unpack, _attributes(sections, _REGISTERS)):
        name, other = _SYMBOL.unpack_from(sections[".symtab"], index * _SYMBOL.size)
        if other & _ENTRY:
            counts[_string(sections[".strtab"], name)] = count
    return counts


def _sections(cubin: bytes) -> dict[str, bytes]:
    start, count, names = struct.unpack_from("<40xQ12xHH", cubin)
    heads = [_SECTION.unpack_from(cubin, start + n * _SECTION.size) for n in range(count)]
    return {_string(cubin, heads[names][1] + name): cubin[at : at + n] for name, at, n in heads}


def _attributes(sections: dict[str, bytes], wanted: int) -> Iterator[bytes]:
    info, at = sections.get(".nv.info", b""), 0
    while at < len(info):
        format, kind, value = struct.unpack_from("<BBH", info, at)
        start, at = at + 4, at + 4 + (value if format == _SIZED else 0)
        if kind == wanted:
            yield info[start:at]


def _string(data: bytes, start: int) -> str:
    return data[start : data.index(0, start)].decode()
