"""The access that a kernel faulted on, and the arguments of a launch that failed."""

from typing import Annotated, Literal

import msgspec

from hostcall.facts.contents import Contents
from hostcall.facts.launches import Candidate
from hostcall.facts.memory import Block
from hostcall.facts.stacks import Frame

PAGE_BYTES = 4096  # of an address that is not exact
MOST_CHARACTERS = 200  # of a name or a type

AccessKind = Literal["read", "write", "atomic"]
Space = Literal["global", "shared", "local"]
Relation = Literal["inside", "past_end", "before_start", "freed", "host", "null", "unknown"]
# What is wrong with a pointer. One that is `stray` is in no memory that hostcall knows of.
Flaw = Literal["host", "freed", "misaligned", "other_gpu", "stray", "null"]

_Text = Annotated[str, msgspec.Meta(max_length=MOST_CHARACTERS)]


class PointedBlock(Block, kw_only=True):
    """A block as it was for one launch, so it is not freed if that came only afterwards."""

    freed_stack: list[Frame] = []
    reused_stack: list[Frame] = []  # of the block that has a freed one's place now


class Address(msgspec.Struct, kw_only=True):
    """Where a kernel faulted."""

    value: int  # for shared or local memory, an offset in that
    exact: bool  # False if it is only the start of the page
    access: AccessKind | None = None
    offset: int | None = None  # from the start of the block
    block: PointedBlock | None = None
    relation: Relation = "unknown"
    space: Space = "global"
    candidates: list[PointedBlock] = []  # if several blocks fit


class Argument(msgspec.Struct, kw_only=True):
    """An argument of a launch, or one pointer in an argument that is a struct."""

    index: int  # counted from 1, as the kernel's source has them
    name: _Text | None = None
    type: _Text | None = None
    value: bool | int | float | Literal["nan", "inf", "-inf"] | None = None  # None for a struct
    relation: Relation | None = None  # None unless it is a pointer
    block: PointedBlock | None = None
    contents: Contents | None = None
    offset: int | None = None  # from the start of the block
    flaw: Flaw | None = None
    accessed: bool = False  # whether the fault's address lies where it points, or beside its block
    member: int | None = None  # where in the struct it is, in bytes
    position: int = 0  # and where in the bytes of all the arguments

    @property
    def address(self) -> int:
        """Of a pointer."""
        return max(self.value, 0) if isinstance(self.value, int) else 0


class Input(msgspec.Struct):
    """A block that was read by the launches just before a failed one, from the same line."""

    block: PointedBlock | None
    contents: Contents
    is_reduced: bool = False  # by the last reduction among them, as to a minimum


class Race(msgspec.Struct):
    """An argument's block was freed, and a launch on another stream had its memory first."""

    position: int  # of the argument
    block: PointedBlock
    successor: PointedBlock
    launch: Candidate  # that was given the successor
    stream: int  # of that launch


class DriverReport(msgspec.Struct, kw_only=True):
    """What else is known of a fault from the kernel driver, and the limits that bear on it."""

    is_read: bool  # False if the driver gives no report that hostcall can read
    violation: _Text | None = None  # as in interposer/companion/fault_report.py
    stack_bytes: int | None = None  # for each thread
    shared_bytes: int | None = None  # for each block of the launch
