"""Reading a linked cubin's registers. Before CUDA 12.9, the linker gives them to no log: it prints
them on the program's own standard error."""

from __future__ import annotations

import io
import struct
from collections.abc import Iterator

# A bit of st_other marks a kernel's symbol. pyelftools takes that bit for padding, and drops it.
_ST_OTHER_OFFSET = 5
_KERNEL = 0x10
_SIZED = 4  # the format of an attribute whose 16-bit value is the size of what follows
_REGISTERS = 0x2F  # EIATTR_REGCOUNT, as nvdisasm names it: a symbol's index, and its count


def registers(cubin: bytes) -> dict[str, int]:
    """The registers that each kernel is launched with, which cover the functions that it calls."""
    # Imported here, because it is slow to import and a cached module does not need it.
    from elftools.elf.elffile import ELFFile
    from elftools.elf.sections import SymbolTableSection

    sections = {section.name: section for section in ELFFile(io.BytesIO(cubin)).iter_sections()}
    if ".nv.info" not in sections:
        return {}
    symbols = sections[".symtab"]
    assert isinstance(symbols, SymbolTableSection)
    flags = symbols.data()[_ST_OTHER_OFFSET :: symbols["sh_entsize"]]
    counts = {}
    for value in _attributes(sections[".nv.info"].data(), _REGISTERS):
        index, count = struct.unpack("<II", value)
        if flags[index] & _KERNEL:
            counts[symbols.get_symbol(index).name] = count
    return counts


def _attributes(info: bytes, wanted: int) -> Iterator[bytes]:
    """The values of one kind of attribute in `.nv.info`, whose format is NVIDIA's own."""
    stream = io.BytesIO(info)
    while head := stream.read(4):
        format, kind, size = struct.unpack("<BBH", head)
        value = stream.read(size if format == _SIZED else 0)
        if kind == wanted:
            yield value
