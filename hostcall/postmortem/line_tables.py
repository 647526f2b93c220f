"""The lines of a kernel's instructions, from a cubin that the driver has not loaded."""

from __future__ import annotations

import contextlib
import struct
from collections.abc import Iterable
from typing import TYPE_CHECKING

from hostcall.instrument import elf
from hostcall.instrument.elf import BadImage, Elf

if TYPE_CHECKING:
    from hostcall.facts.stacks import Frame

_LINES = b".debug_line"
_START = 1 << 32  # where a kernel is taken to be loaded
_WORD = struct.Struct("<Q")


def are_in(code: bytes) -> bool:
    """Whether it is a cubin with a line table."""
    with contextlib.suppress(BadImage):
        return code.startswith(elf.MAGIC) and bool(Elf(code).named(_LINES))
    return False


def frames_at(images: Iterable[bytes], symbol: bytes, offset: int) -> list[Frame]:
    """Innermost first. Two libraries can have kernels of one name, and must then agree. Empty if
    none has a line table, or if the kernel's code does not reach so far."""
    found = (_frames_in(image, symbol, offset) for image in filter(are_in, images))
    answers = {tuple(frames) for frames in found if frames}
    return [*answers.pop()] if len(answers) == 1 else []


def _frames_in(image: bytes, symbol: bytes, offset: int) -> list[Frame]:
    from hostcall.postmortem.code import Code  # a short program waits for each import

    with contextlib.suppress(BadImage, StopIteration, IndexError, struct.error):
        return Code([(0, _loaded(image, symbol))]).frames_at(_START + offset)
    return []


def _loaded(image: bytes, symbol: bytes) -> bytearray:
    """As the driver would have it with that kernel loaded, and no other."""
    file, data = Elf(image), bytearray(image)
    kernel = next(each for each in file.symbols if each.is_kernel and file.name_of(each) == symbol)
    addresses = {}
    for index, each in enumerate(file.symbols):
        if each.section == kernel.section:
            addresses[index] = _START + each.value
            at = file.symbol_table.offset + index * elf.SYMBOL.size
            elf.SYMBOL.pack_into(data, at, *each._replace(value=addresses[index]))
    lines = file.named(_LINES)
    for type, form in elf.RELOCATIONS.items():
        for section in file.of_type(type):
            if lines and section.info == lines.number:
                for at, _, index, *added in form.iter_unpack(file.content(section)):
                    if index in addresses:
                        _WORD.pack_into(data, lines.offset + at, addresses[index] + sum(added))
    return data
