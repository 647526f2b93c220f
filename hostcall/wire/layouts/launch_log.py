"""The launch log: a context's newest launches and its streams' progress, in memory that the
interposer and the device write and the daemon reads. interposer/native/launches/launch_log_layout.h
has the writer's structures. A job's last log is stored as it is.

    head      counts of records, of bytes of text and of stamps; flags; the busy streams with no
              lane, plus one; and in a copy that was stored while the job ran, the time of that
    lanes     how far each stream has come, and its first unfinished launches that the ring has lost
    stamps    a ring of launches that may write records, with the device's id and time for each
    records   a ring of launches, and of replays of graphs
    text      a ring of names, stacks and graphs' lists of kernels, as texts.py describes

A record has positions in the text, and so have a stack and a list. The rings are overwritten.

A lane's *progress* is 2n once its stream has come to launch n, and 2n + 1 once that is done.
"""

from __future__ import annotations

import functools
import os
import struct
from collections.abc import Iterator
from typing import NamedTuple

from hostcall.facts.reports import Index
from hostcall.wire.layouts import texts

LAUNCHED, REPLAYED = range(2)
NO_LANE = 0xFFFF
# A record's flags.
REFUSED = 1
AFTER_MARK = 2  # a mark follows its stream's launch before it
HAS_ENTRY_MARK = 4
MAY_BE_HELD = 8  # its stream may have a wait or a copy before it
NO_MARK_AFTER = 16
CANNOT_BE_ASKED = 32  # whether its stream is idle
# The head's flags.
FROZEN = 1  # by a dump, so the lanes have their progress as it was at the fault
RUNS_PAST_FAULTS = 2
ENDED_IDLE = 4  # the daemon sets it, in the copy that it stores
LACKS_WORK = 8  # the context may run kernels that are not in it

_HEAD = struct.Struct("<4Q8x2Q8x")
_LANE = struct.Struct("<8Q")
_STAMP = struct.Struct("<2I4Q2I")
_RECORD = struct.Struct("<3Q2BH3I24s")
_SHAPE = struct.Struct("<6I")
_LANES, _KEPT, _STAMPS, _RECORDS, _TEXT_BYTES = 256, 8, 1 << 13, 1 << 14, 1 << 21
_LANE_BYTES = _LANE.size + _KEPT * _RECORD.size
_STAMPS_START = _HEAD.size + _LANES * _LANE_BYTES
_RECORDS_START = _STAMPS_START + _STAMPS * _STAMP.size
_TEXT_START = _RECORDS_START + _RECORDS * _RECORD.size
_KEPT_AHEAD = 2048  # records, by which a lane keeps one before the ring loses it
_UNDER_WAY = 1 << 18  # bytes of text that may be half written
_SHARES_PREVIOUS, _IS_VOID = 1, 2

BYTES = _TEXT_START + _TEXT_BYTES
DEVICE_BYTES = -(-_RECORDS_START // 65_536) * 65_536  # whole pages, with all that the device writes


class Record(NamedTuple):
    """A launch, or a replay of so many `kernels`, which have the numbers from `number` on."""

    number: int
    time: int  # Unix nanoseconds
    stream: int
    kind: int
    flags: int
    lane: int
    kernel: int  # the position of its name, or of a replay's list
    stack: int
    kernels: int
    shape: bytes

    @property
    def last(self) -> int:
        return self.number + self.kernels - 1


class Lane(NamedTuple):
    """How far a stream has come."""

    last: int  # its last launch
    progress: int
    moved_at: int  # when that was seen to rise, in Unix nanoseconds
    lost: int  # the last launch that was overwritten while unfinished, and is not in `kept`
    kept: list[Record]

    @property
    def done(self) -> int:
        return (self.progress - 1) // 2


class RawStamp(NamedTuple):
    """What the device said just before a launch, or before a replay of that graph."""

    number: int
    kernel: int
    stream: int
    graph: int
    grid_id: int
    time: int


def copy(descriptor: int, flags: int = 0, saved_at: int = 0) -> bytes:
    """The log as it is now, after a head from before the copy began. It reads and does not map, so
    the writer can do the reader no harm. Text that has never been written is left off."""
    before = os.pread(descriptor, _HEAD.size, 0).ljust(_HEAD.size, b"\0")
    size = _TEXT_START + min(_HEAD.unpack(before)[1], _TEXT_BYTES) - _HEAD.size
    content = os.pread(descriptor, size, _HEAD.size)
    after = os.pread(descriptor, _HEAD.size, 0).ljust(_HEAD.size, b"\0")
    *counts, own, with_no_lane, _ = _HEAD.unpack(after)
    return before + _HEAD.pack(*counts, own | flags, with_no_lane, saved_at) + content


def text_end(descriptor: int) -> int:
    return int(_HEAD.unpack(os.pread(descriptor, _HEAD.size, 0))[1])


def dimensions(shape: bytes) -> tuple[Index, Index]:
    """Of the grid, and of its blocks."""
    sizes = _SHAPE.unpack(shape)
    return sizes[:3], sizes[3:]


class Log:
    """A `copy`. Whatever its bytes are, it gives records and texts or leaves them out."""

    def __init__(self, copied: bytes) -> None:
        copied = copied.ljust(BYTES + _HEAD.size, b"\0")
        self._records, self.text_end, self._stamps, *_ = _HEAD.unpack_from(copied)
        later = _HEAD.unpack_from(copied, _HEAD.size)
        self._later_records, self._later_text_end, self._later_stamps, self.flags = later[:4]
        self._with_no_lane, self.saved_at = later[4:]
        self._data = memoryview(copied)[_HEAD.size :]
        ring = self._data[_TEXT_START:BYTES]
        self.texts = texts.Texts(ring, self._later_text_end, _TEXT_BYTES - _UNDER_WAY)

    def newest_first(self) -> Iterator[Record]:
        first = max(0, max(self._records, self._later_records) - _RECORDS + 1)
        for at in reversed(range(first, self._records)):
            yield self._record(_RECORDS_START + at % _RECORDS * _RECORD.size)

    @functools.cached_property
    def lanes(self) -> dict[int, Lane]:
        """Those that have had a launch, by their index."""
        found = {}
        for index in range(_LANES):
            at = _HEAD.size + index * _LANE_BYTES
            _, last, marked, waited, frozen, moved, lost, count = _LANE.unpack_from(self._data, at)
            progress = frozen if self.flags & FROZEN else max(marked, waited)
            if self.flags & ENDED_IDLE:
                progress = 2 * last + 1
            kept = [
                self._record(at + _LANE.size + n * _RECORD.size) for n in range(min(count, _KEPT))
            ]
            if last:
                found[index] = Lane(last, max(progress, 1), moved, lost, kept)
        return found

    @property
    def may_lack_launches(self) -> bool:
        """Whether an unfinished one may be in no lane, or have been lost while it was copied."""
        if self._later_records - self._records >= _KEPT_AHEAD - 1:
            return True
        if self._with_no_lane:  # a log of 0.1.0 has no such count
            return not self.is_done_with_no_lane
        return len(self.lanes) == _LANES and any(r.lane >= _LANES for r in self.newest_first())

    @property
    def is_done_with_no_lane(self) -> bool:
        """Whether all launches are known to be done that were made while every lane was busy."""
        return self._with_no_lane == 1 or bool(self.flags & ENDED_IDLE)

    @property
    def is_unfinished(self) -> bool:
        """Whether any launch may have been under way, or have failed."""
        if self.flags & (LACKS_WORK | RUNS_PAST_FAULTS) or self.saved_at or self.may_lack_launches:
            return True
        busy = {index: lane for index, lane in self.lanes.items() if lane.last > lane.done}
        if any(
            max(lane.lost, *(r.last for r in lane.kept), 0) > lane.done for lane in busy.values()
        ):
            return True
        return bool(busy) and any(
            r.lane in busy and r.last > busy[r.lane].done and not r.flags & REFUSED
            for r in self.newest_first()
        )

    def stamps(self) -> Iterator[RawStamp]:
        """Those that the device has come to, oldest first."""
        first = max(0, max(self._stamps, self._later_stamps) - _STAMPS + 1)
        said = None
        for at in range(first, self._stamps):
            fields = _STAMP.unpack_from(self._data, _STAMPS_START + at % _STAMPS * _STAMP.size)
            check, grid_id, time, number, stream, graph, kernel, flags = fields
            if not flags & _SHARES_PREVIOUS:
                # A replay's stamp has the number of its first kernel, which may write no records.
                good = time and not flags & _IS_VOID and (graph or check == number % 2**32)
                said = (grid_id, time) if good else None
            if said:
                yield RawStamp(number, kernel, stream, graph, *said)

    def stacks_from(self, start: int) -> Iterator[texts.RawStack]:
        """Those written since the text ended at `start`, or else those of the records."""
        if self.texts.has(start):
            return self.texts.stacks_between(start, self.text_end)
        return map(self.texts.stack, {record.stack for record in self.newest_first()})

    def _record(self, position: int) -> Record:
        return Record._make(_RECORD.unpack_from(self._data, position))
