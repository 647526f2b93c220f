"""The images with line tables that a program has loaded, kept for the line of a fault."""

from __future__ import annotations

import contextlib
import struct
import threading
from typing import TYPE_CHECKING

from hostcall.instrument import elf
from hostcall.instrument.elf import BadImage, Elf

if TYPE_CHECKING:
    from hostcall.facts.stacks import Frame

_MOST_BYTES = 128 << 20  # the oldest make room
_LINES = b".debug_line"
_START = 1 << 32  # where a kernel is taken to be loaded
_WORD = struct.Struct("<Q")


class LineTables:
    """By the companion's number for each image."""

    def __init__(self) -> None:
        self._images: dict[int, bytes] = {}
        self._bytes = 0
        self._lock = threading.Lock()

    def add(self, number: int, code: bytes) -> None:
        """It is kept only if it is a cubin with a line table."""
        with contextlib.suppress(BadImage):
            if code.startswith(elf.MAGIC) and Elf(code).named(_LINES):
                self._keep(number, code)

    def with_kernel(self, symbol: bytes, number: int | None) -> list[bytes]:
        """With no `number`, all that have a kernel of that name."""
        with self._lock:
            images = [image for its, image in self._images.items() if number in (its, None)]
        return [image for image in images if symbol + b"\0" in image]

    def _keep(self, number: int, image: bytes) -> None:
        with self._lock:
            self._images[number] = image
            self._bytes += len(image)
            while self._bytes > _MOST_BYTES:
                self._bytes -= len(self._images.pop(next(iter(self._images))))


def frames_at(image: bytes, symbol: bytes, offset: int) -> list[Frame]:
    """Innermost first. Empty if the kernel's code does not reach so far."""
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
