"""What the second process is told, and what it answers, over a socket of their own.

It gets a Plan, and answers with an Ending once it is ready or cannot be. Then it gets the index of
one candidate at a time, and answers each with an Ending. It can take no more after a fault.
"""

import socket
from typing import TypeVar

import msgspec

from hostcall.facts.rows import Index

# For all candidates together. On a GPU where many processes fail at once, starting takes seconds.
SECONDS = 8

T = TypeVar("T")


class Block(msgspec.Struct):
    """A driver allocation of the failed process. Whoever has its handle can read it."""

    address: int
    size: int
    handle: bytes

    def __repr__(self) -> str:
        return f"<block of {self.size} bytes>"


class Setup(msgspec.Struct, frozen=True):
    """How a kernel was launched, apart from its arguments."""

    grid: Index
    block: Index
    cluster: Index  # zeros if the launch gave no size
    is_cooperative: bool
    shared_bytes: int  # dynamic


class Kernel(msgspec.Struct):
    """A launch, as it was made."""

    image: int  # its index among the plan's
    symbol: bytes
    setup: Setup
    arguments: list[bytes]


class Candidate(msgspec.Struct):
    """A launch or a graph's kernels, and the blocks that their arguments point into."""

    kernels: list[Kernel]
    blocks: list[Block]


class Plan(msgspec.Struct):
    """All that the second process needs."""

    device: int
    stack_limit: int  # bytes for each thread, or zero if that is not known
    images: list[bytes] = []
    candidates: list[Candidate] = []


class Ending(msgspec.Struct):
    """How a candidate has ended. With nothing set, it ran to its end."""

    cause: str | None = None  # of its fault, as CUDA names it
    driver_fault: bytes = b""  # what the kernel driver has said of that: a DriverFault
    trouble: str | None = None  # why it was not run


def send(to: socket.socket, message: Plan | int | Ending) -> None:
    data = msgspec.msgpack.encode(message)
    to.sendall(len(data).to_bytes(8, "little"))
    to.sendall(data)


def receive(source: socket.socket, type: type[T]) -> T:
    """Raises EOFError if the other process has gone."""
    size = int.from_bytes(_exactly(source, 8), "little")
    return msgspec.msgpack.decode(_exactly(source, size), type=type)


def _exactly(source: socket.socket, size: int) -> bytearray:
    rest = memoryview(data := bytearray(size))
    while rest:
        if not (count := source.recv_into(rest)):
            raise EOFError
        rest = rest[count:]
    return data
