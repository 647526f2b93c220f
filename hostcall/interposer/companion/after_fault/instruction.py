"""The kernel and the line of the instruction that has faulted."""

import functools

from hostcall.facts.stacks import Frame
from hostcall.instrument.fatbin import Read
from hostcall.interposer.companion.fault_report import FaultReport, Suspect
from hostcall.postmortem import line_tables
from hostcall.postmortem.line_tables import LineTables
from hostcall.wire.jobs import notes

# Where driver 580 keeps the address of a kernel's code, in what a CUfunction points to. No public
# call gives that. What another driver has there is taken for nothing, unless the instruction lies
# in the kernel's code by it.
_CODE_ADDRESS = 0x68
_LARGEST_KERNEL = 1 << 26  # bytes


def locate(report: FaultReport, tables: LineTables, read: Read) -> notes.Instruction | None:
    """`read` reads the program's memory. None unless the kernel was built with a line table."""

    @functools.cache
    def start_of(function: int) -> int:
        return int.from_bytes(read(function + _CODE_ADDRESS, 8), "little") if function else 0

    def offset_in(suspect: Suspect) -> int:
        return report.instruction - start_of(suspect.function)

    near = (each for each in report.suspects if 0 <= offset_in(each) < _LARGEST_KERNEL)
    if not report.instruction or not (nearest := min(near, key=offset_in, default=None)):
        return None
    if not (frames := _frames(nearest, offset_in(nearest), tables)):
        return None
    # A suspect of which nothing is known may be the same kernel.
    same = (start_of(nearest.function), 0)
    numbers = [each.number for each in report.suspects if start_of(each.function) in same]
    return notes.Instruction(frames, numbers if len(numbers) <= notes.MAX_IMPLICATED else [])


def _frames(suspect: Suspect, offset: int, tables: LineTables) -> list[Frame]:
    """Two libraries can have kernels of one name, and must then agree."""
    images = tables.with_kernel(suspect.symbol, suspect.image)
    found = (line_tables.frames_at(image, suspect.symbol, offset) for image in images)
    answers = {tuple(frames) for frames in found if frames}
    return [*answers.pop()] if len(answers) == 1 else []
