"""A core dump's grids, warps and exceptions. The CUDA toolkit's cudacoredump.h has the format: each
table is a section that names the row of another that it belongs to."""

import struct
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from hostcall.facts.rows import Index
from hostcall.facts.stacks import Frame
from hostcall.instrument.elf import Elf, Section
from hostcall.postmortem.code import Code, OtherLines

_IMAGE, _CALLS, _CONTEXTS, _SMS, _GRIDS, _BLOCKS, _WARPS, _THREADS = (
    0x80000000 + kind for kind in (7, 8, 10, 11, 12, 13, 14, 15)
)
_SM = struct.Struct("<8xIIQ")
_CONTEXT = struct.Struct("<Q")
_GRID = struct.Struct("<2Q8xQ40x6I")
_BLOCK = struct.Struct("<Q3I")
_WARP = struct.Struct("<Q8xIII")
_THREAD = struct.Struct("<Q8x5I")
_CALL = struct.Struct("<8xQ")
_INSTRUCTION_BYTES = 16
_MOST_CALLS = 16


class Grid(NamedTuple):
    """A launch that is on the device."""

    kernel: str | None
    grid_dim: Index
    block_dim: Index
    context: int  # its handle


class Thread(NamedTuple):
    """A thread, and the instruction that it is at."""

    grid: Grid | None
    block: Index
    in_block: Index
    address: int
    calls: tuple[int, ...]  # the addresses of the calls that it is in, innermost first


class Failure(NamedTuple):
    """An exception. A trap is number zero, and a thread may have ended before it was noticed."""

    exception: int
    address: int | None
    thread: Thread | None


class _Warp(NamedTuple):
    """A row of a table of warps, with its block and the table of its threads."""

    grid: Grid | None
    block: Index
    error_address: int | None
    active_lanes: int
    has_trapped: bool
    threads: Section


class Dump:
    """It raises BadImage, at first or as it is read."""

    def __init__(self, data: bytes, other_lines: OtherLines | None = None) -> None:
        self._file = file = Elf(memoryview(data), "the core dump")
        for kind in (_IMAGE, _CALLS, _CONTEXTS, _SMS, _GRIDS, _BLOCKS, _WARPS, _THREADS):
            if sum(section.size for section in file.of_type(kind)) > len(data):
                raise file.error("cut short")
        contexts = {
            (section.number, number): handle
            for section in file.of_type(_CONTEXTS)
            for number, [handle] in enumerate(file.rows(section, _CONTEXT))
        }
        images = (
            (contexts.get(file[image.link].owner, 0), file.content(image))
            for image in file.of_type(_IMAGE)
        )
        self.code = Code(images, other_lines)
        self._grids: dict[object, Grid | None] = {}  # by device and id
        for section in file.of_type(_GRIDS):
            for id, context, entry, *sizes in file.rows(section, _GRID):
                shape = _index(sizes[:3]), _index(sizes[3:])
                grid = Grid(self.code.kernel_at(entry), *shape, context)
                # Two contexts of one device can have the same id, and a block does not say whose.
                is_first = (section.owner, id) not in self._grids
                self._grids[section.owner, id] = grid if is_first else None
        self._calls = {each.owner: each for each in file.of_type(_CALLS) if each.size}

    def failures(self) -> Iterator[Failure]:
        """Those with a thread come first."""
        for warp in self._warps():
            for row, (address, lane, *index, exception) in self._threads_of(warp):
                if exception or (warp.has_trapped and warp.active_lanes >> lane % 32 & 1):
                    # A thread has gone on past its error, and stands just after its trap.
                    at = warp.error_address or address - _INSTRUCTION_BYTES * (not exception)
                    yield Failure(exception, at, self._thread(warp, row, index, at))
                    break
        for section in self._file.of_type(_SMS):
            if section.entry_size >= _SM.size:  # from driver 555
                for exception, has_address, address in self._file.rows(section, _SM):
                    if exception:
                        yield Failure(exception, address if has_address else None, None)

    def stopped_threads(self) -> Iterator[Thread]:
        """For each warp, its first thread at each instruction that some are at."""
        for warp in self._warps():
            seen = set()
            for row, (address, _, *index, _) in self._threads_of(warp):
                if address not in seen:
                    seen.add(address)
                    yield self._thread(warp, row, index, self.code.waits_at(address))

    def frames_of(self, address: int, calls: tuple[int, ...] = ()) -> list[Frame]:
        return [frame for at in (address, *calls) for frame in self.code.frames_at(at)]

    def _warps(self) -> Iterator[_Warp]:
        file = self._file
        blocks = {
            (section.number, number): (file[section.link].owner, *row)
            for section in file.of_type(_BLOCKS)
            for number, row in enumerate(file.rows(section, _BLOCK))
        }
        threads = {section.owner: section for section in file.of_type(_THREADS)}
        for section in file.of_type(_WARPS):
            if not (block := blocks.get(section.owner)):
                raise file.error("damaged")
            for number, (address, active, trapped, failed) in enumerate(file.rows(section, _WARP)):
                if table := threads.get((section.number, number)):
                    grid = self._grids.get(block[:2])
                    error_address = address if failed else None
                    yield _Warp(
                        grid, _index(block[2:]), error_address, active, bool(trapped), table
                    )

    def _threads_of(self, warp: _Warp) -> Iterator[tuple[int, tuple[Any, ...]]]:
        return enumerate(self._file.rows(warp.threads, _THREAD))

    def _thread(self, warp: _Warp, row: int, index: list[int], address: int) -> Thread:
        table = self._calls.get((warp.threads.number, row))
        returns = [at for [at] in self._file.rows(table, _CALL)] if table else []
        if len(returns) > _MOST_CALLS:  # as after a runaway recursion
            del returns[_MOST_CALLS // 2 : -_MOST_CALLS // 2]
        calls = tuple(at - _INSTRUCTION_BYTES for at in returns)
        return Thread(warp.grid, warp.block, _index(index), address, calls)


def _index(values: Sequence[Any]) -> Index:
    return values[0], values[1], values[2]
