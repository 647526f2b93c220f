"""What the companion asks of a program that has failed, for kernels with no line table.

The request is in JSON. The answer is a list in MessagePack, with a cubin for each kernel, which is
empty if the program cannot compile that one again.
"""

import zlib

import msgspec


class Wanted(msgspec.Struct, frozen=True):
    """A kernel, and the cubin that it was loaded from."""

    symbol: str
    digest: int


class Request(msgspec.Struct):
    """To compile these again, with line tables."""

    kernels: list[Wanted]
    seconds: float  # for all of them


def digest(cubin: bytes) -> int:
    """Frameworks differ in the zeros that they keep at a cubin's end."""
    return zlib.crc32(cubin.rstrip(b"\0"))
