"""What the interposer knew when the GPU stopped. native/faults/fault_report.cpp gathers it."""

from typing import Literal, NamedTuple

# What the GPU's multiprocessor has objected to, where that is more than an unmapped address.
Violation = Literal["misaligned", "shared_range", "local_range", "stack_overflow", "address_space"]


class Access(NamedTuple):
    """What the kernel driver says of the access that faulted."""

    address: int | None  # for shared or local memory, an offset in that
    is_exact: bool  # False if it is only the start of a 4 KiB page
    access: Literal["read", "write", "atomic"] | None
    violation: Violation | None
    space: Literal["global", "shared", "local"] = "global"


class Suspect(NamedTuple):
    """A kernel that may have been running, by itself or in a replay. Its bytes are never stored."""

    number: int
    symbol: bytes  # as the driver names it, so mangled
    time: int  # of the launch or the replay, in Unix nanoseconds
    defined_at: int  # when its arguments were given, which for a graph's node is at its capture
    arguments: list[bytes] | None  # None if they are not known
    shared_bytes: int  # static and dynamic, for each block


class FaultReport(NamedTuple):
    """Of one context."""

    suspects: list[Suspect]
    access: Access | None  # None for a trap or an assert, or if the driver has told nothing
    is_from_driver: bool  # whether the kernel driver's own report could be read
    stack_limit: int  # bytes for each thread, or zero if that is not known
