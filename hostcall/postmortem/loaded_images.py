"""The images that a program has loaded, as it gave them, so that their kernels can be run again."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import NamedTuple

import xxhash

from hostcall.errors import HostcallError
from hostcall.instrument import elf
from hostcall.instrument.elf import BadImage, Elf

_MOST_BYTES = 64 << 20  # the oldest make room


class _Kept(NamedTuple):
    """An image's code. Where that can be read again, only its names are kept."""

    content: bytes
    address: int | None = None  # in the program
    digest: int = 0  # of the code


class LoadedImages:
    """Each is the cubin or the PTX that the driver would take, by the companion's number for it."""

    def __init__(self) -> None:
        self._images: dict[int, _Kept] = {}
        self._bytes = 0
        self._lock = threading.Lock()

    def add(self, number: int, code: bytes, address: int | None) -> None:
        """`address` is given if the image lies in a file that the program has mapped."""
        kept = _Kept(code)
        if address is not None and code.startswith(elf.MAGIC):
            with contextlib.suppress(BadImage):
                file = Elf(code)
                names = bytes(file.content(file[file.symbol_table.link]))
                kept = _Kept(names, address, xxhash.xxh3_64_intdigest(code))
        with self._lock:
            self._images[number] = kept
            self._bytes += len(kept.content)
            while self._bytes > _MOST_BYTES:
                self._bytes -= len(self._images.pop(next(iter(self._images))).content)

    def of_kernel(
        self, symbol: bytes, number: int | None, code_at: Callable[[int], bytes]
    ) -> bytes:
        """A library's kernel has no `number`, and is found by its name. `code_at` reads the image
        at an address of the program. Raises HostcallError."""
        with self._lock:
            images = [each for its, each in self._images.items() if number in (its, None)]
        try:
            found = {*_having(symbol, images, code_at)}
            if len({_instructions(code, symbol) for code in found}) > 1:
                raise HostcallError("the program has loaded different kernels of that name")
        except BadImage:
            found = set()
        if not found:
            raise HostcallError("hostcall does not have the kernel's code")
        return found.pop()


def _having(symbol: bytes, images: list[_Kept], code_at: Callable[[int], bytes]) -> Iterator[bytes]:
    for content, address, digest in images:
        is_cubin = address is not None or content.startswith(elf.MAGIC)
        if (b"\0%s\0" if is_cubin else b".entry %s") % symbol not in content:
            continue
        code = content if address is None else code_at(address)
        if address is not None and xxhash.xxh3_64_intdigest(code) != digest:
            raise BadImage("its library has been unloaded")
        yield code


def _instructions(code: bytes, symbol: bytes) -> bytes:
    """Of PTX, the whole text."""
    if not code.startswith(elf.MAGIC):
        return code
    file = Elf(code)
    section = file.named(b".text." + symbol)
    return bytes(file.content(section)) if section else code
