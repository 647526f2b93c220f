"""The kernel and the line of the instruction that has faulted."""

import functools
from collections.abc import Callable, Iterable

from hostcall.instrument.fatbin import Read
from hostcall.interposer.companion.fault_report import FaultReport, Suspect
from hostcall.postmortem import line_tables
from hostcall.wire.jobs import notes

# Where driver 580 keeps the address of a kernel's code, in what a CUfunction points to. No public
# call gives that. What another driver has there is taken for nothing, unless the instruction lies
# in the kernel's code by it.
_CODE_ADDRESS = 0x68
_LARGEST_KERNEL = 1 << 26  # bytes


def locate(
    report: FaultReport, cubins: Callable[[bytes, int | None], Iterable[bytes]], read: Read
) -> notes.Instruction | None:
    """`cubins` takes a kernel's symbol and the number of its image, and `read` reads the program's
    memory. None unless one of those cubins has a line table."""

    @functools.cache
    def start_of(function: int) -> int:
        return int.from_bytes(read(function + _CODE_ADDRESS, 8), "little") if function else 0

    def offset_in(suspect: Suspect) -> int:
        return report.instruction - start_of(suspect.function)

    near = (each for each in report.suspects if 0 <= offset_in(each) < _LARGEST_KERNEL)
    if not report.instruction or not (nearest := min(near, key=offset_in, default=None)):
        return None
    images = cubins(nearest.symbol, nearest.image)
    if not (frames := line_tables.frames_at(images, nearest.symbol, offset_in(nearest))):
        return None
    # A suspect of which nothing is known may be the same kernel.
    same = (start_of(nearest.function), 0)
    numbers = [each.number for each in report.suspects if start_of(each.function) in same]
    return notes.Instruction(frames, numbers if len(numbers) <= notes.MAX_IMPLICATED else [])
