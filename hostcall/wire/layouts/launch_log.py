"""The launch log: a context's newest launches and its streams' progress, in memory that the
interposer and the device write and the daemon reads. launch_log_layout.h defines its structures. A
job's last log is stored as it is.

    head      counts and flags
    slots     how far each stream has come, and its first unfinished launches that the ring has lost
    stamps    a ring of launches that may write records, with the device's id and time for each
    records   a ring of launches, and of replays of graphs
    text      a ring of names, stacks and graphs' lists of kernels, as texts.py describes

A record has positions in the text, and so have a stack and a list. The rings are overwritten.

A slot's *progress* is 2n once its stream has come to launch n, and 2n + 1 once that is done.
Events show it, and now and then a mark. The logs of 0.1.0 have marks alone.
"""

import functools
import os
from collections.abc import Iterator
from typing import NamedTuple

from hostcall._native import CONSTANTS, ENUMS
from hostcall.facts.rows import Index
from hostcall.wire.layouts import texts
from hostcall.wire.layouts.headers import fields_of, struct_of

REPLAYED = ENUMS["LogRecord::Kind"]["replayed"]
NO_SLOT = CONSTANTS["no_slot"]
_OF_RECORD, _OF_LOG = ENUMS["LogRecord::Flags"], ENUMS["LogMemory::Flags"]
REFUSED = _OF_RECORD["refused"]
AFTER_MARK = _OF_RECORD["after_mark"]
HAS_ENTRY_MARK = _OF_RECORD["has_entry_mark"]
MAY_BE_HELD = _OF_RECORD["may_be_held"]
NO_MARK_AFTER = _OF_RECORD["no_mark_after"]
CANNOT_BE_ASKED = _OF_RECORD["cannot_be_asked"]
AFTER_EVENT = _OF_RECORD["after_event"]
HAS_ENTRY_EVENT = _OF_RECORD["has_entry_event"]
FROZEN = _OF_LOG["frozen"]
RUNS_PAST_FAULTS = _OF_LOG["runs_past_faults"]
ENDED_IDLE = _OF_LOG["ended_idle"]
LACKS_WORK = _OF_LOG["lacks_work"]
CAUGHT = _OF_LOG["caught"]
SHARES_FAULTS = _OF_LOG["shares_faults"]
COPY_MAY_HAVE_FAILED = _OF_LOG["copy_may_have_failed"]
_SHARES_PREVIOUS, _IS_VOID = map(ENUMS["Stamp::Flags"].__getitem__, ("shares_previous", "is_void"))

_SLOTS, _STAMPS, _RECORDS, _TEXT = map(
    fields_of("LogMemory").__getitem__, ("slots", "stamps", "ring", "text")
)
_KEPT = fields_of("StreamSlot")["kept"]
BYTES = _TEXT.offset + _TEXT.size
DEVICE_BYTES = -(-_RECORDS.offset // 65_536) * 65_536  # whole pages, with all that it writes


class Record(NamedTuple):
    """A launch, or a replay of so many `kernels`, which have the numbers from `number` on."""

    number: int
    time: int  # Unix nanoseconds
    stream: int
    kind: int
    flags: int
    slot: int
    kernel: int  # the position of its name, or of a replay's list
    stack: int
    kernels: int
    shape: bytes

    @property
    def last(self) -> int:
        return self.number + self.kernels - 1


class StreamSlot(NamedTuple):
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


_COUNTS = "records", "text_end", "stamp_count"
_HEAD_FIELDS = *_COUNTS, "flags", "busy_with_no_slot", "saved_at", "copy_stack"
_SLOT_FIELDS = "last", "marked", "waited", "frozen", "moved_at", "lost", "kept_count"
_STAMP_FIELDS = "check", "grid_id", "time", "number", "stream", "graph", "kernel", "flags"
_HEAD = struct_of("LogMemory", _HEAD_FIELDS, until="slots")
_SLOT = struct_of("StreamSlot", _SLOT_FIELDS, until="kept")
_STAMP = struct_of("Stamp", _STAMP_FIELDS)
_RECORD = struct_of("LogRecord", Record._fields)
_SHAPE = struct_of("Shape", ("grid", "block"))
NO_SHAPE = bytes(_SHAPE.size)


def copy(descriptor: int, flags: int = 0, saved_at: int = 0) -> bytes:
    """The log as it is now, after a head from before the copy began. It reads and does not map, so
    the writer can do the reader no harm. Text that has never been written is left off."""
    before = os.pread(descriptor, _HEAD.size, 0).ljust(_HEAD.size, b"\0")
    size = _TEXT.offset + min(_HEAD.unpack(before)[1], _TEXT.size) - _HEAD.size
    content = os.pread(descriptor, size, _HEAD.size)
    after = os.pread(descriptor, _HEAD.size, 0).ljust(_HEAD.size, b"\0")
    *counts, own, with_no_slot, _, copy_stack = _HEAD.unpack(after)
    # The slots were copied before the flags, and are exact only if they were so from the start.
    own &= ~CAUGHT | _HEAD.unpack(before)[len(_COUNTS)]
    return before + _HEAD.pack(*counts, own | flags, with_no_slot, saved_at, copy_stack) + content


def new_stacks(descriptor: int, start: int) -> texts.NewStacks:
    """If some have been overwritten since `start`, it gives those of the records."""
    if _HEAD.unpack(os.pread(descriptor, _HEAD.size, 0))[1] == start:
        return (), start
    log = Log(copy(descriptor))
    if log.texts.has(start):
        return log.texts.stacks_between(start, log.text_end), log.text_end
    return map(log.texts.stack, {record.stack for record in log.newest_first()}), log.text_end


def slots_of(descriptor: int) -> dict[int, StreamSlot]:
    """As `Log.slots`, with no copy of the rest. Slots are taken in order, and most logs use few."""
    count = 4
    while True:
        data = os.pread(descriptor, _SLOTS.offset + count * _SLOTS.item_size, 0)
        if len(slots := _slots_in(data, 0, count)) < count or count == _SLOTS.items:
            return slots
        count = min(4 * count, _SLOTS.items)


def _slots_in(data: bytes | memoryview, flags: int, most: int) -> dict[int, StreamSlot]:
    found = {}
    for index in range(most):
        at = _SLOTS.offset + index * _SLOTS.item_size
        last, marked, waited, frozen, moved, lost, count = _SLOT.unpack_from(data, at)
        progress = frozen if flags & FROZEN else max(marked, waited)
        if flags & ENDED_IDLE:
            progress = 2 * last + 1
        if last:
            places = range(at + _KEPT.offset, at + _KEPT.offset + _KEPT.size, _RECORD.size)
            kept = [Record._make(_RECORD.unpack_from(data, each)) for each in places[:count]]
            found[index] = StreamSlot(last, max(progress, 1), moved, lost, kept)
    return found


def dimensions(shape: bytes) -> tuple[Index, Index]:
    """Of the grid, and of its blocks."""
    sizes = _SHAPE.unpack(shape)
    return sizes[:3], sizes[3:]


class Log:
    """A `copy`. Whatever its bytes are, it gives records and texts or leaves them out."""

    def __init__(self, copied: bytes) -> None:
        copied = copied.ljust(_TEXT.offset + _HEAD.size, b"\0")
        self._records, self.text_end, self._stamps, *_ = _HEAD.unpack_from(copied)
        later = _HEAD.unpack_from(copied, _HEAD.size)
        self._later_records, self._later_text_end, self._later_stamps, self.flags = later[:4]
        self._with_no_slot, self.saved_at, copy_stack = later[4:]
        self.copy_stack = (copy_stack - 1) % 2**32 if copy_stack else None  # a position
        written = _TEXT.offset + min(self._later_text_end, _TEXT.size)
        self._data = memoryview(copied.ljust(written + _HEAD.size, b"\0"))[_HEAD.size :]
        ring = self._data[_TEXT.offset : BYTES]
        good = _TEXT.size - CONSTANTS["Texts::most_for_a_stack"]  # so much may be half written
        self.texts = texts.Texts(ring, self._later_text_end, good)

    def newest_first(self) -> Iterator[Record]:
        offset, count = _RECORDS.offset, _RECORDS.items
        first = max(0, max(self._records, self._later_records) - count + 1)
        for at in reversed(range(first, self._records)):
            yield self._record(offset + at % count * _RECORD.size)

    @functools.cached_property
    def slots(self) -> dict[int, StreamSlot]:
        """Those that have had a launch, by their index."""
        return _slots_in(self._data, self.flags, _SLOTS.items)

    @property
    def may_lack_launches(self) -> bool:
        """Whether an unfinished one may be in no slot, or have been lost while it was copied."""
        if self._later_records - self._records >= CONSTANTS["kept_ahead"] - 1:
            return True
        if self._with_no_slot:  # a log of 0.1.0 has no such count
            return not self.is_done_with_no_slot
        most = _SLOTS.items
        return len(self.slots) == most and any(r.slot >= most for r in self.newest_first())

    @property
    def is_done_with_no_slot(self) -> bool:
        """Whether all launches are known to be done that were made while every slot was busy."""
        return self._with_no_slot == 1 or bool(self.flags & ENDED_IDLE)

    @property
    def is_unfinished(self) -> bool:
        """Whether any launch may have been under way, or have failed."""
        hides_work = self.flags & (LACKS_WORK | RUNS_PAST_FAULTS | COPY_MAY_HAVE_FAILED)
        if hides_work or self.saved_at or self.may_lack_launches:
            return True
        busy = {index: slot for index, slot in self.slots.items() if slot.last > slot.done}
        if any(
            max(slot.lost, *(r.last for r in slot.kept), 0) > slot.done for slot in busy.values()
        ):
            return True
        return bool(busy) and any(
            r.slot in busy and r.last > busy[r.slot].done and not r.flags & REFUSED
            for r in self.newest_first()
        )

    def stamps(self) -> Iterator[RawStamp]:
        """Those that the device has come to, oldest first."""
        offset, count = _STAMPS.offset, _STAMPS.items
        first = max(0, max(self._stamps, self._later_stamps) - count + 1)
        said = None
        for at in range(first, self._stamps):
            fields = _STAMP.unpack_from(self._data, offset + at % count * _STAMP.size)
            check, grid_id, time, number, stream, graph, kernel, flags = fields
            if not flags & _SHARES_PREVIOUS:
                # A replay's stamp has the number of its first kernel, which may write no records.
                good = time and not flags & _IS_VOID and (graph or check == number % 2**32)
                said = (grid_id, time) if good else None
            if said:
                yield RawStamp(number, kernel, stream, graph, *said)

    def _record(self, position: int) -> Record:
        return Record._make(_RECORD.unpack_from(self._data, position))
