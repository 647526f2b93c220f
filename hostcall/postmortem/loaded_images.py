"""The images that a program has loaded, kept for the line of a fault and for running it again."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import NamedTuple

import xxhash

from hostcall.errors import HostcallError
from hostcall.instrument import elf
from hostcall.instrument.elf import BadImage, Elf
from hostcall.postmortem import line_tables

_MOST_BYTES = 128 << 20  # the oldest make room


class Outline(NamedTuple):
    """What is enough to find a cubin again. Of PTX or of a damaged cubin, it has no names."""

    names: bytes  # of its symbols
    digest: int  # of the code
    has_lines: bool

    @classmethod
    def of(cls, code: bytes) -> "Outline":
        with contextlib.suppress(BadImage):
            names = Elf(code).symbol_names
            return cls(names, xxhash.xxh3_64_intdigest(code), line_tables.are_in(code))
        return cls(b"", 0, False)


class _Kept(NamedTuple):
    """An image's code. Where that can be read again, only its names are kept."""

    content: bytes
    address: int | None = None  # in the program
    digest: int = 0  # of the code
    compiled: bytes = b""  # from that PTX, if hostcall has done it and it has a line table

    @property
    def size(self) -> int:
        return len(self.content) + len(self.compiled)


class LoadedImages:
    """Each is the cubin or the PTX that the driver would take, by the companion's number for it."""

    def __init__(self, keeps_all: bool = True) -> None:
        """If not, it keeps only those with line tables."""
        self._keeps_all = keeps_all
        self._images: dict[int, _Kept] = {}
        self._bytes = 0
        self._lock = threading.Lock()

    def add(
        self, number: int, outline: Outline, address: int | None, code: Callable[[], bytes]
    ) -> None:
        """`address` is given if the image lies in a file that the program has mapped."""
        if outline.has_lines or (self._keeps_all and (address is None or not outline.names)):
            self._keep(number, _Kept(code()))
        elif self._keeps_all:
            self._keep(number, _Kept(outline.names, address, outline.digest))

    def add_compiled(self, number: int, text: bytes, cubin: bytes) -> None:
        """For PTX that has been added, and that the driver gets as this cubin."""
        if line_tables.are_in(cubin):
            self._keep(number, _Kept(text * self._keeps_all, compiled=cubin))

    def cubins(self, symbol: bytes, number: int | None) -> list[bytes]:
        """Those with that kernel that are kept whole, as all with line tables are. With no
        `number`, they are all that have a kernel of that name."""
        whole = (each.compiled or each.content for each in self._of(number) if not each.address)
        return [each for each in whole if each.startswith(elf.MAGIC) and symbol + b"\0" in each]

    def of_kernel(
        self, symbol: bytes, number: int | None, code_at: Callable[[int], bytes]
    ) -> bytes:
        """A library's kernel has no `number`, and is found by its name. `code_at` reads the image
        at an address of the program. Raises HostcallError."""
        try:
            found = {*_having(symbol, self._of(number), code_at)}
            if len({instructions(code, symbol) for code in found}) > 1:
                raise HostcallError("the program has loaded different kernels of that name")
        except BadImage:
            found = set()
        if not found:
            raise HostcallError("hostcall does not have the kernel's code")
        return found.pop()

    def _of(self, number: int | None) -> list[_Kept]:
        with self._lock:
            return [each for its, each in self._images.items() if number in (its, None)]

    def _keep(self, number: int, kept: _Kept) -> None:
        with self._lock:
            self._bytes += kept.size - self._images.get(number, _Kept(b"")).size
            self._images[number] = kept
            while self._bytes > _MOST_BYTES:
                self._bytes -= self._images.pop(next(iter(self._images))).size


def _having(symbol: bytes, images: list[_Kept], code_at: Callable[[int], bytes]) -> Iterator[bytes]:
    for content, address, digest, _ in images:
        is_cubin = address is not None or content.startswith(elf.MAGIC)
        if (b"\0%s\0" if is_cubin else b".entry %s") % symbol not in content:
            continue
        code = content if address is None else code_at(address)
        if address is not None and xxhash.xxh3_64_intdigest(code) != digest:
            raise BadImage("its library has been unloaded")
        yield code


def instructions(code: bytes, symbol: bytes) -> bytes:
    """Of that kernel. Of PTX, they are the whole text. Raises BadImage."""
    if not code.startswith(elf.MAGIC):
        return code
    file = Elf(code)
    section = file.named(b".text." + symbol)
    return bytes(file.content(section)) if section else code
