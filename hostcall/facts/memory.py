"""Blocks of memory, and what kernels, lines and libraries hold."""

from typing import Literal

import msgspec

from hostcall.facts.rows import Index, Row, ThreadId
from hostcall.facts.stacks import Frame, origin
from hostcall.wording.kernel_names import short_name
from hostcall.wording.text import counted, place, size

Trend = Literal["once", "steady", "growing"]
Memory = Literal["heap", "driver", "pool"]
# "pool" is one of which only the total is known. "spare" is what a tracked pool has cached but does
# not use. The "rest" of the card is other processes', and the driver's own.
Owner = Literal["user", "pool", "spare", "library", "hostcall", "rest"]


class Block(Row, kw_only=True):
    """A block, and the call that allocated it. One from the host has no launch or thread."""

    address: int
    bytes: int
    kernel: str | None
    file: str | None
    line: int | None
    launch: int | None
    block: Index | None
    thread: Index | None
    time: float
    launch_number: int | None = None
    memory: Memory = "heap"
    allocator: str | None = None  # the kind of the driver's block, or the pool's name
    stack: list[Frame] = []
    owner: str | None = None  # unless it is the user's
    freed: float | None = None
    freed_by: list[Frame] = []

    def holding(self, address: int) -> str:
        """Where in it the address lies, for people."""
        who = f"by {short_name(self.kernel)} at {place(self.file, self.line)}"
        if self.memory != "heap":
            whose = f"for {self.owner} " if self.owner else ""
            kind = "" if self.allocator == "plain" else f" ({self.allocator})"
            who = f"{whose}at {origin(self.stack)}{kind}"
        text = (
            f"{address:#x} is {counted(address - self.address, 'byte')} into a block of "
            f"{counted(self.bytes, 'byte')} at {self.address:#x}, allocated {who}"
        )
        if self.freed is None:
            return text
        return f"{text}, and already freed{f' at {origin(self.freed_by)}' * bool(self.freed_by)}"


class Holding(Row, kw_only=True):
    """Memory from the host's allocations that one owner holds. `str` gives it for people."""

    owner: Owner
    bytes: int
    memory: Memory = "driver"
    name: str | None = None  # of the pool or the library. For a line of the user's, its allocator.
    blocks: int = 0
    on_card: bool = True  # False for pinned and managed memory
    pinned: bool = False
    trend: Trend | None = None
    stack: list[Frame] = []  # of the user's line, or of the one that grows most
    grew_to: int | None = None  # if none grows now: the peak of that line, which once did
    exact: bool = True
    growing_bytes: int | None = None  # of that line alone, in a row for all of the user's

    def __str__(self) -> str:
        whose = {
            "user": f"from {origin(self.stack)}" if self.name else "from other lines",
            "pool": f"in {self.name}'s {'pinned ' * self.pinned}pool (only its total is known)",
            "spare": f"cached but unused in {self.name}'s pool",
            "library": f"held by {self.name}{' on the host' * self.pinned}",
            "hostcall": "held by hostcall",
            "rest": "held by other processes and the driver itself",
        }[self.owner]
        blocks = (
            f" in {counted(self.blocks, 'block')}" if self.owner == "user" and self.name else ""
        )
        return f"{size(self.bytes)}{blocks} {whose}{', growing' * (self.trend == 'growing')}"


class SizeBin(msgspec.Struct):
    """One bar of a histogram of allocation sizes."""

    up_to: int  # bytes, and more than half that
    mallocs: int


class Allocs(Row, kw_only=True):
    """The heap use of a kernel or of one launch, or else what a line of the host has allocated."""

    kernel: str | None
    launch: int | None
    mallocs: int
    frees: int
    live_blocks: int
    live_bytes: int
    peak_bytes: int
    sizes: list[SizeBin]  # empty for a launch
    reserved_bytes: int  # of the whole heap
    exact: bool
    launch_number: int | None = None
    memory: Memory = "heap"
    allocator: str | None = None
    file: str | None = None
    line: int | None = None
    stack: list[Frame] = []

    def order(self) -> tuple[int, int]:
        return -self.live_bytes, -self.peak_bytes


class HeapHistory(Row, kw_only=True):
    """A kernel's or a host line's live bytes over time, in up to 512 points."""

    kernel: str | None
    points: list[tuple[float, int, int]]  # a time, the bytes then, and the most since just before
    memory: Memory = "heap"
    allocator: str | None = None
    file: str | None = None
    line: int | None = None
    stack: list[Frame] = []


class Leak(Row, kw_only=True):
    """The live blocks of one site."""

    kernel: str | None
    file: str | None
    line: int | None
    blocks: int
    bytes: int
    exact: bool
    smallest: int
    largest: int
    oldest: float
    newest: float
    age: float  # seconds from the oldest until now, or until the job ended
    trend: Trend
    launch_count: int
    launches: list[int]  # the first few
    threads: list[ThreadId]  # a few
    launch_numbers: list[int] = []  # of a few
    memory: Memory = "heap"
    allocator: str | None = None
    stack: list[Frame] = []  # of most of its bytes

    def order(self) -> tuple[int, int]:
        return -self.bytes, -self.blocks
