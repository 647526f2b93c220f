"""What the interposer knew when the GPU stopped. native/faults/fault_report.cpp gathers it."""

import array
import io
import struct
from collections.abc import Iterator
from typing import Literal, NamedTuple

from hostcall.driver import Driver
from hostcall.wire.layouts import launch_log, stream_heads
from hostcall.wire.layouts.headers import struct_of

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
    offsets: list[int]  # of the arguments, among the bytes of all


class FaultReport(NamedTuple):
    """Of one context."""

    suspects: list[Suspect]
    access: Access | None  # None for a trap or an assert, or if the driver has told nothing
    is_from_driver: bool  # whether the kernel driver's own report could be read
    stack_limit: int  # bytes for each thread, or zero if that is not known
    has_all_suspects: bool = False  # no other kernel, and no copy, can have faulted


class _DriverFault(NamedTuple):
    is_read: int
    warp_error: int
    instruction: int
    address: int
    has_page: int
    access: int
    page: int


_HEAD = struct_of("FaultHead", ("fault", "stack_limit"))
_FAULT = struct_of("DriverFault", _DriverFault._fields)
_SIZES = "shared_bytes", "symbol_bytes", "parameters", "argument_bytes"
_KERNEL = struct_of("UnfinishedKernel", ("number", "defined_at", *_SIZES))
_PARAMETER = struct.Struct("<II")
_FIRST_ROOM = 1 << 16
_MOST_SUSPECTS = 1 << 15

# The GPU's own numbers, as NVIDIA's open drivers have them.
_ACCESSES: dict[int, Literal["read", "write", "atomic"]] = {
    0: "read",
    1: "write",
    2: "atomic",
    4: "atomic",
}
_VIOLATIONS: dict[int, Violation] = {
    0x0E: "shared_range",
    0x0F: "misaligned",
    0x10: "address_space",
    0x16: "stack_overflow",
}


def read(driver: Driver, context: tuple[int, int], log_descriptor: int) -> FaultReport:
    """`context` has a handle and an id."""
    _fetch(driver, context, [])  # which has the log flagged, if a copy is a suspect
    log = launch_log.Log(launch_log.copy(log_descriptor))
    records, is_whole = stream_heads.suspects(log)
    if sum(record.kernels for record in records) > _MOST_SUSPECTS:
        records, is_whole = [], False
    if not (report := _fetch(driver, context, sorted(record.last for record in records))):
        return FaultReport([], None, False, 0)
    packed, stack_limit = _HEAD.unpack_from(report)
    fault = _DriverFault._make(_FAULT.unpack(packed))
    times = {n: record.time for record in records for n in range(record.number, record.last + 1)}
    suspects = [*_suspects(io.BytesIO(report[_HEAD.size :]), times)]
    has_others = log.flags & (launch_log.SHARES_FAULTS | launch_log.COPY_MAY_HAVE_FAILED)
    is_whole &= len(suspects) == len(times) and not has_others
    return FaultReport(suspects, _access(fault), bool(fault.is_read), stack_limit, is_whole)


def _fetch(driver: Driver, context: tuple[int, int], last_numbers: list[int]) -> bytes:
    wanted, size = array.array("Q", last_numbers).tobytes(), _FIRST_ROOM
    report = bytearray()
    while size > len(report):
        report = bytearray(size)
        size = driver.invoke(
            "hostcall_fault_report", *context, wanted, len(last_numbers), report, len(report)
        )
    return bytes(report[:size])


def _suspects(report: io.BytesIO, times: dict[int, int]) -> Iterator[Suspect]:
    while head := report.read(_KERNEL.size):
        number, defined_at, shared_bytes, symbol_bytes, count, size = _KERNEL.unpack(head)
        symbol = report.read(symbol_bytes)
        places = [*_PARAMETER.iter_unpack(report.read(count * _PARAMETER.size))]
        given = report.read(size)
        arguments = [given[at : at + its] for at, its in places] if given else None
        time, offsets = times[number], [at for at, _ in places]
        yield Suspect(number, symbol, time, defined_at or time, arguments, shared_bytes, offsets)


def _access(fault: _DriverFault) -> Access | None:
    if violation := _VIOLATIONS.get(fault.warp_error):
        space: Literal["global", "shared", "local"] = "global"
        if violation == "stack_overflow":
            space = "local"
        elif violation == "shared_range" or fault.address < 1 << 24:
            space = "shared"
        return Access(fault.address, True, None, violation, space)
    return Access(fault.page, False, _ACCESSES.get(fault.access), None) if fault.has_page else None
