"""Where a job's streams stand, by the progress in its launch log."""

import collections
from dataclasses import dataclass
from typing import NamedTuple

from hostcall.facts.launches import LaunchState
from hostcall.wire.layouts import launch_log
from hostcall.wire.layouts.launch_log import Log, Record, StreamSlot


@dataclass
class StreamHead:
    """A stream's first unfinished launches, as far as nothing tells them apart. One of them is
    running, unless the stream waits for something else."""

    records: list[Record]
    behind: list[Record]
    state: LaunchState  # `queued` if the stream has not come to them
    since: int  # Unix nanoseconds
    whole: bool  # False if the log has lost launches that may belong here

    @property
    def is_bounded(self) -> bool:
        """Whether the stream has no copy there, which could be what has failed."""
        return self.state == "running" and not (
            self.records and self.records[-1].flags & launch_log.NO_MARK_AFTER
        )


def of_log(log: Log) -> list[StreamHead]:
    """One for each busy stream, oldest first, for a GPU that has had no fault."""
    return _heads(log, trusts_events=True)


def at_fault(log: Log) -> list[StreamHead]:
    """The same after a fault. The streams may have gone on since their events were last queried,
    unless the fault was caught, and then only the marks bound them."""
    return _heads(log, trusts_events=bool(log.flags & launch_log.CAUGHT))


class Suspects(NamedTuple):
    """The launches and replays that may have been running at a fault."""

    records: list[Record]
    whole: bool  # no other launch can have been
    are_bounded: bool  # as `StreamHead.is_bounded` has it, for each of their streams
    were_polled_too_soon: bool  # a stream has several that a later poll would have told apart


def suspects(log: Log) -> Suspects:
    heads = at_fault(log)
    busy = [head for head in heads if head.state != "queued"]
    lacks_some = log.may_lack_launches or log.flags & launch_log.LACKS_WORK
    later = (record for head in heads for record in head.records[1:])
    return Suspects(
        records=[record for head in busy for record in head.records],
        whole=all(head.whole for head in busy) and not lacks_some,
        are_bounded=all(head.is_bounded for head in busy),
        were_polled_too_soon=any(record.flags & launch_log.AFTER_EVENT for record in later),
    )


def is_done(log: Log, record: Record) -> bool:
    if record.slot == launch_log.NO_SLOT:
        return log.is_done_with_no_slot
    return record.slot in log.slots and record.last <= log.slots[record.slot].done


def _heads(log: Log, trusts_events: bool) -> list[StreamHead]:
    busy = {index: slot for index, slot in log.slots.items() if slot.last > slot.done}
    done_by_all = min((slot.done for slot in busy.values()), default=2**64)
    unfinished = collections.defaultdict[int, list[Record]](list)
    for record in log.newest_first():
        if record.last <= done_by_all:
            break
        if record.slot in busy and record.last > busy[record.slot].done:
            unfinished[record.slot].append(record)
    heads = (_head(slot, unfinished[index][::-1], trusts_events) for index, slot in busy.items())
    return sorted(filter(None, heads), key=lambda head: (head.records or head.behind)[0].number)


def _head(slot: StreamSlot, in_ring: list[Record], trusts_events: bool) -> StreamHead | None:
    kept = [record for record in slot.kept if record.last > slot.done]
    if not (records := kept + [r for r in in_ring if not kept or r.number > kept[-1].number]):
        return None
    has_gap = slot.lost > slot.done
    entry = launch_log.HAS_ENTRY_MARK | launch_log.HAS_ENTRY_EVENT * trusts_events

    def is_apart(record: Record) -> bool:
        """From those before it. A launch that overlaps goes past one that the driver refused."""
        has_event = record.flags & launch_log.AFTER_EVENT and not record.flags & launch_log.REFUSED
        has_mark = record.flags & (launch_log.AFTER_MARK | launch_log.HAS_ENTRY_MARK)
        return bool(has_mark or (has_event and trusts_events))

    end = next((at for at, r in enumerate(records) if at and is_apart(r)), len(records))
    whole = not has_gap or end < len(kept)
    end = end if whole else len(kept)

    first = records[0]
    state: LaunchState = "running"
    if not whole and not kept:
        state = "unknown"
    elif slot.progress >= 2 * first.number:
        state = "running"
    elif first.flags & entry:
        state = "queued"
    elif first.flags & launch_log.MAY_BE_HELD:
        state = "unknown"
    unseen = launch_log.NO_MARK_AFTER | launch_log.CANNOT_BE_ASKED
    if state == "running" and end == len(records) and records[-1].flags & unseen == unseen:
        state = "unknown"
    taken, behind = (
        [record for record in part if not record.flags & launch_log.REFUSED]
        for part in (records[:end], records[end:])
    )
    if not taken and not behind:
        return None
    return StreamHead(taken, behind, state, max(first.time, slot.moved_at), whole)
