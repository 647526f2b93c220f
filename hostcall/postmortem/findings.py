"""What a dump says, as notes for the daemon."""

from __future__ import annotations

import math
from typing import NamedTuple

from hostcall import _native
from hostcall.facts.stacks import Frame, users_frame
from hostcall.postmortem.dump import Dump, Grid, Thread
from hostcall.wire.jobs import notes

NO_LINE_TABLE = "the kernel has no line table: build it with -lineinfo"

_TRAP, _ILLEGAL_INSTRUCTION, _ASSERT = 0, 4, 12
# By CUDBGException_t of the toolkit's cudadebugger.h.
_EXCEPTIONS = {
    _TRAP: "a trap",
    _ILLEGAL_INSTRUCTION: "an illegal instruction",
    5: "an address outside the block's shared memory or the thread's stack",
    6: "a misaligned address",
    7: "an address in the wrong kind of memory",
    8: "a jump to an invalid address",
    9: "an overflow of the stack",
    10: "an illegal address",
    _ASSERT: "a failed assert",
    14: "an illegal address",
    17: "an address outside the cluster's shared memory",
    18: "an access to a block of the cluster that has ended",
    19: "an overwritten canary of the stack",
    20: "an access outside the block's tensor memory",
    21: "tensor memory that was not freed",
    22: "a call that needs a newer driver",
    23: "a jump to a misaligned address",
    24: "a jump past the end of the address space",
    25: "a misaligned register",
    26: "an instruction that is wrongly encoded",
    27: "an instruction with an illegal operand",
    28: "a register that the kernel does not have",
    29: "an invalid address in constant memory",
    30: "an illegal address",
    31: "an arrival at an mbarrier that is locked or expects no more",
    32: "an error in the cluster's shared memory that cannot be corrected",
    33: "a stack past the limit that CUDA has set",
    34: "an operation on a block of the cluster that is not there",
    35: "an overflow of the stack",
    36: "a failed copy of the tensor memory accelerator",
}
_MOST_FRAMES = 12
_MOST_GROUPS = 500
_SAMPLES = 8


class OfFault(NamedTuple):
    """What a dump says of a fault."""

    note: notes.Dumped
    status: int  # that the driver would have given with no dump
    context: int = 0  # the handle of the one that it has come from, if that is known


def of_fault(dump: Dump, status: int) -> OfFault:
    failure = min(dump.failures(), key=lambda each: each.exception == _TRAP, default=None)
    if not failure:
        why = "the dump shows no failure, which may have been that of a copy"
        return OfFault(notes.Dumped(why), status)
    exception, address, thread = failure
    what = _EXCEPTIONS.get(exception, f"exception {exception}")
    if exception == _ASSERT:
        status = _native.CUDA_ERROR_ASSERT
    elif exception == _ILLEGAL_INSTRUCTION and address and not dump.code.has(address):
        what, status = _EXCEPTIONS[8], _native.CUDA_ERROR_ILLEGAL_ADDRESS

    grid = thread.grid if thread else None
    frames = _shortened(dump.frames_of(address or 0, thread.calls if thread else ()))
    note = notes.Dumped(
        trouble=_trouble(frames),
        exception=what,
        kernel=grid.kernel if grid else dump.code.kernel_at(address or 0),
        shape=(grid.grid_dim, grid.block_dim) if grid else None,
        thread=(thread.block, thread.in_block) if thread else None,
        frames=frames,
    )
    return OfFault(note, status, _context_of(dump, grid, address or 0))


def of_stop(dump: Dump) -> dict[int, list[notes.StoppedWarps]]:
    """Groups each context's warps by the user's line. Smallest first. One whose threads stand apart
    is in each of their groups."""
    groups: dict[tuple[int, str | None, object], tuple[list[Frame], set[tuple[int, int]]]] = {}
    places: dict[object, tuple[list[Frame], Frame | None]] = {}
    for thread in dump.stopped_threads():
        if (key := (thread.address, thread.calls)) not in places:
            frames = _shortened(dump.frames_of(*key))
            places[key] = frames, users_frame(frames)
        frames, own = places[key]
        kernel = thread.grid.kernel if thread.grid else None
        context = _context_of(dump, thread.grid, thread.address)
        groups.setdefault((context, kernel, own), (frames, set()))[1].add(_warp_of(thread))
    found: dict[int, list[notes.StoppedWarps]] = {}
    smallest_first = sorted(groups.items(), key=lambda each: len(each[1][1]))
    for (context, kernel, _), (frames, warps) in smallest_first[:_MOST_GROUPS]:
        group = notes.StoppedWarps(kernel, frames, len(warps), sorted(warps)[:_SAMPLES])
        found.setdefault(context, []).append(group)
    return found


def _context_of(dump: Dump, grid: Grid | None, address: int) -> int:
    return grid.context if grid else dump.code.context_at(address)


def _trouble(frames: list[Frame]) -> str | None:
    if not frames:
        return "the dump shows no instruction of a kernel"
    return None if any(frame.line for frame in frames) else NO_LINE_TABLE


def _shortened(frames: list[Frame]) -> list[Frame]:
    """The user's are at the outer end."""
    half = _MOST_FRAMES // 2
    return frames if len(frames) <= _MOST_FRAMES else frames[:half] + frames[-half:]


def _warp_of(thread: Thread) -> tuple[int, int]:
    grid_dim, block_dim = thread.grid[1:3] if thread.grid else ((1, 1, 1), (1, 1, 1))

    def linear(index: tuple[int, ...], sizes: tuple[int, ...]) -> int:
        return sum(at * math.prod(sizes[:axis]) for axis, at in enumerate(index)) % 2**63

    return linear(thread.block, grid_dim), linear(thread.in_block, block_dim) // 32
