"""What an address of device code stands for, by the images in a dump."""

import contextlib
import functools
import struct
import zlib
from collections.abc import Callable, Iterable
from typing import NamedTuple

from hostcall.facts.stacks import Frame
from hostcall.instrument.elf import BadImage, Bytes, Elf
from hostcall.instrument.sites import kernel_name
from hostcall.postmortem.line_table import LineTable
from hostcall.wording.text import decode

_LOWEST_ADDRESS = 1 << 24  # below it is an offset in code that has not been loaded
# The same from sm_70 on: an opcode's low nine bits, then the two parts of a branch's distance.
_INSTRUCTION = struct.Struct("<HBxi8x")
_BARRIERS, _BRANCH, _LOAD_CONSTANT = (0x11D, 0x148), 0x147, 0x182
_BRANCHES_AND_MEMORY = 0x140  # and above
_KERNEL_CHARACTERS, _MOST_CHARACTERS = 1000, 500

# The frames at an offset in the kernel of that symbol, from somewhere other than its own image.
OtherLines = Callable[[bytes, int], list[Frame]]


class _Function(NamedTuple):
    """A function that is loaded. One that only its kernel calls lies inside that kernel."""

    start: int
    size: int
    symbol: bytes
    is_kernel: bool
    image: Elf
    section: int
    context: int


class Code:
    """The functions that were loaded, and their line tables."""

    def __init__(
        self, images: Iterable[tuple[int, Bytes]], other_lines: OtherLines | None = None
    ) -> None:
        """Each image comes with the handle of its context."""
        self._other_lines = other_lines
        self._functions: list[_Function] = []
        self._holding = functools.cache(self._find_holding)
        self._after_barriers = functools.cache(_after_barriers)
        self._lines = functools.cache(_lines_of)
        for context, image in images:
            with contextlib.suppress(BadImage):  # the others may have what is wanted
                self._functions += _functions_of(Elf(image), context)

    def has(self, address: int) -> bool:
        return bool(self._holding(address))

    def context_at(self, address: int) -> int:
        return next((each.context for each in self._holding(address)), 0)

    def kernel_at(self, address: int) -> str | None:
        found = next((each for each in self._holding(address) if each.is_kernel), None)
        return _name(found.symbol)[:_KERNEL_CHARACTERS] if found else None

    def waits_at(self, address: int) -> int:
        """A thread that waits in a barrier runs on until it would branch or use memory. This gives
        the barrier's address then, unless a loop begins on the way: it may as well be in that."""
        if not (holding := self._holding(address)):
            return address
        return self._after_barriers(holding[0].image, holding[0].section).get(address, address)

    def frames_at(self, address: int) -> list[Frame]:
        """Innermost first. With no line table there is one, whose file is the offset."""
        if not (holding := self._holding(address)):
            return []
        function = holding[0]
        name = _name(function.symbol)[:_MOST_CHARACTERS]
        table = self._lines(function.image)
        if not (place := table and table.at(address)):
            kernel, other = holding[-1], self._other_lines
            frames = other(kernel.symbol, address - kernel.start) if other else []
            return frames or [Frame(f"+{address - function.start:#x}", None, name)]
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


def _functions_of(image: Elf, context: int) -> Iterable[_Function]:
    for each in image.symbols:
        if each.is_function and each.size and each.value >= _LOWEST_ADDRESS:
            name = image.name_of(each)[:4096]
            yield _Function(
                each.value, each.size, name, each.is_kernel, image, each.section, context
            )


def _after_barriers(image: Elf, number: int) -> dict[int, int]:
    section = image[number]
    code = image.content(section)[: section.size // _INSTRUCTION.size * _INSTRUCTION.size]
    instructions = {
        section.address + count * _INSTRUCTION.size: (opcode & 0x1FF, low, high)
        for count, (opcode, low, high) in enumerate(_INSTRUCTION.iter_unpack(code))
    }
    loops = {
        address + _INSTRUCTION.size + distance
        for address, (opcode, low, high) in instructions.items()
        if opcode == _BRANCH and high < 0
        for distance in (high, (high << 8) + 4 * low)  # before sm_90, and from then on
    }
    found = {}
    barrier = None
    for address, (opcode, _, _) in instructions.items():
        if barrier and address not in loops:
            found[address] = barrier
        if opcode in _BARRIERS:
            barrier = address
        elif address in loops or (opcode >= _BRANCHES_AND_MEMORY and opcode != _LOAD_CONSTANT):
            barrier = None
    return found


def _lines_of(image: Elf) -> LineTable | None:
    with contextlib.suppress(BadImage, ValueError, struct.error, zlib.error):
        return LineTable(image)
    return None
