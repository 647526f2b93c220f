"""What the interposer knew when the GPU stopped. native/faults/fault_report.cpp gathers it."""

import array
import io
import math
import struct
from collections.abc import Callable, Iterator, Sequence
from typing import Literal, NamedTuple

from hostcall._native import CONSTANTS
from hostcall.driver import Argument, Driver
from hostcall.facts.accesses import AccessKind, Space
from hostcall.postmortem.rerun.plan import Setup
from hostcall.wire.layouts import launch_log, stream_heads
from hostcall.wire.layouts.headers import struct_of
from hostcall.wire.layouts.texts import RawStack

# What the GPU's multiprocessor has objected to, where that is more than an unmapped address.
Violation = Literal["misaligned", "shared_range", "local_range", "stack_overflow", "address_space"]


class Access(NamedTuple):
    """What the kernel driver says of the access that faulted."""

    address: int | None  # for shared or local memory, an offset in that
    is_exact: bool  # False if it is only the start of a 4 KiB page
    access: AccessKind | None
    violation: Violation | None
    space: Space = "global"


class Suspect(NamedTuple):
    """A kernel that may have been running, by itself or in a replay. Its bytes are never stored."""

    number: int
    symbol: bytes  # as the driver names it, so mangled
    time: int  # of the launch or the replay, in Unix nanoseconds
    defined_at: int  # when its arguments were given, which for a graph's node is at its capture
    arguments: list[bytes] | None  # None if they are not known
    shared_bytes: int  # static and dynamic, for each block
    offsets: list[int]  # of the arguments, among the bytes of all
    function: int = 0  # the driver's handle, if it is known
    image: int | None = None  # the number that Images has given it. None for a library's.
    setup: Setup | None = None  # None if too little is known to launch it again
    stack: RawStack = ()  # the host's


class FaultReport(NamedTuple):
    """Of one context."""

    suspects: list[Suspect]
    access: Access | None  # None for a trap or an assert, or if the driver has told nothing
    is_from_driver: bool  # whether the kernel driver's own report could be read
    stack_limit: int  # bytes for each thread, or zero if that is not known
    has_all_suspects: bool = False  # no other kernel, and no copy, can have faulted
    instruction: int = 0  # the address of the one that has faulted, if the driver gives it
    may_read_memory: bool = False  # it stays as the fault has left it
    is_under_mps: bool = False
    # Some that have ended, in order: those just before a check of a flag, and those of other
    # streams that were made after a suspect.
    finished: Sequence[Suspect] = ()


class _DriverFault(NamedTuple):
    is_read: int
    warp_error: int
    address_error: int
    instruction: int
    address: int
    has_page: int
    access: int
    page: int


_HEAD = struct_of("FaultHead", ("fault", "stack_limit", "may_read_memory"))
_FAULT = struct_of("DriverFault", _DriverFault._fields)
_KERNEL = struct_of(
    "UnfinishedKernel",
    (
        *("number", "defined_at", "function", "image", "shape", "cluster"),
        *("is_cooperative", "has_arguments", "static_shared", "dynamic_shared"),
        *("symbol_bytes", "parameters", "argument_bytes"),
    ),
)
_BLOCK = struct_of("ExportedBlock", ("address", "size", "handle"))
_PARAMETER = struct.Struct("<II")
_FIRST_ROOM = 1 << 16
_MOST_SUSPECTS = 1 << 15
_OTHER_CAUSES = (
    launch_log.SHARES_FAULTS | launch_log.COPY_MAY_HAVE_FAILED | launch_log.RUNS_PAST_FAULTS
)

# The GPU's own numbers.
_ACCESSES: dict[int, AccessKind] = {0: "read", 1: "write", 2: "atomic", 4: "atomic"}
_WARP_ERRORS: dict[int, Violation] = {0xF: "misaligned", 0x10: "address_space"}
# What a warp's error says of its address. These are as an H100 has given them.
_ADDRESS_ERRORS: dict[int, tuple[Violation | None, Space]] = {
    0x1: (None, "global"),
    0x2: ("local_range", "local"),
    0x3: ("stack_overflow", "local"),
    0x5: ("misaligned", "global"),
    0xC: ("shared_range", "shared"),
    0xD: ("misaligned", "shared"),
}


def read(driver: Driver, context: tuple[int, int], log_descriptor: int) -> FaultReport:
    """`context` has a handle and an id."""
    driver.invoke("hostcall_settle_logs")
    log = launch_log.Log(launch_log.copy(log_descriptor))
    records, is_whole, _, were_polled_too_soon = stream_heads.suspects(log)
    if sum(record.kernels for record in records) > _MOST_SUSPECTS:
        records, is_whole = [], False
    if not (report := _fetch(driver, context, sorted(record.last for record in records))):
        return FaultReport([], None, False, 0)
    packed, stack_limit, may_read_memory = _HEAD.unpack_from(report)
    fault = _DriverFault._make(_FAULT.unpack(packed))
    by_number = {n: record for record in records for n in range(record.number, record.last + 1)}
    reported = [*_suspects(io.BytesIO(report[_HEAD.size :]), _finder(log, by_number), log)]
    suspects = [each for each in reported if each.number in by_number]
    finished = sorted(each for each in reported if each.number not in by_number)
    is_whole &= len(suspects) == len(by_number) and not log.flags & _OTHER_CAUSES
    is_whole &= not were_polled_too_soon
    access, is_read = _access(fault), bool(fault.is_read)
    return FaultReport(
        suspects,
        access,
        is_read,
        stack_limit,
        is_whole,
        fault.instruction,
        bool(may_read_memory),
        bool(log.flags & launch_log.SHARES_FAULTS),
        finished,
    )


def exported_blocks(driver: Driver) -> Iterator[tuple[int, int, bytes]]:
    """The address, size and IPC handle of each. A handle must never be stored or shown."""
    return _BLOCK.iter_unpack(_of_any_size(driver, "hostcall_exported_blocks"))


def access_in(driver_fault: bytes) -> Access | None:
    return _access(_DriverFault._make(_FAULT.unpack(driver_fault)))


def _fetch(driver: Driver, context: tuple[int, int], last_numbers: list[int]) -> bytes:
    wanted = array.array("Q", last_numbers).tobytes()
    return _of_any_size(driver, "hostcall_fault_report", *context, wanted, len(last_numbers))


def _of_any_size(driver: Driver, function: str, *arguments: Argument) -> bytes:
    """The function also takes a buffer and its size, and returns the size that it needs."""
    size, data = _FIRST_ROOM, bytearray()
    while size > len(data):
        data = bytearray(size)
        size = driver.invoke(function, *arguments, data, len(data))
    return bytes(data[:size])


def _finder(
    log: launch_log.Log, known: dict[int, launch_log.Record]
) -> Callable[[int], launch_log.Record | None]:
    """For a launch's record by its number. It reads the log only as far back as it must."""
    newest_first, found, oldest = log.newest_first(), dict(known), math.inf

    def find(number: int) -> launch_log.Record | None:
        nonlocal oldest
        while number not in found and number < oldest and (record := next(newest_first, None)):
            found.setdefault(record.number, record)
            oldest = record.number
        return found.get(number)

    return find


def _suspects(
    report: io.BytesIO, record_of: Callable[[int], launch_log.Record | None], log: launch_log.Log
) -> Iterator[Suspect]:
    while head := report.read(_KERNEL.size):
        number, defined_at, function, image, shape, x, y, z, *rest = _KERNEL.unpack(head)
        is_cooperative, has_arguments, static, dynamic, symbol_bytes, count, size = rest
        symbol = report.read(symbol_bytes)
        places = [*_PARAMETER.iter_unpack(report.read(count * _PARAMETER.size))]
        given = report.read(size)
        if not (record := record_of(number)):  # the log has lost it
            continue
        sizes = launch_log.dimensions(shape if record.kind == launch_log.REPLAYED else record.shape)
        yield Suspect(
            number,
            symbol,
            time=record.time,
            defined_at=defined_at or record.time,
            arguments=[given[at : at + its] for at, its in places] if given else None,
            shared_bytes=static + dynamic,
            offsets=[at for at, _ in places],
            function=function,
            image=None if image == CONSTANTS["from_library"] else image,
            setup=Setup(*sizes, (x, y, z), bool(is_cooperative), dynamic)
            if has_arguments
            else None,
            stack=log.texts.stack(record.stack),
        )


def _access(fault: _DriverFault) -> Access | None:
    if fault.address_error in _ADDRESS_ERRORS:
        violation, space = _ADDRESS_ERRORS[fault.address_error]
        is_below = space == "shared" and fault.address >> 31 == 1  # a negative offset, in 32 bits
        return Access(None if is_below else fault.address, not is_below, None, violation, space)
    if violation := _WARP_ERRORS.get(fault.warp_error):
        return Access(None, False, None, violation)
    return Access(fault.page, False, _ACCESSES.get(fault.access), None) if fault.has_page else None
