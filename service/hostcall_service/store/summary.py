"""The figures of `ps`, and how far they can be trusted."""

from __future__ import annotations

import msgspec

from hostcall import _native as layout
from hostcall.facts.jobs import State
from hostcall_service import _native
from hostcall_service.store.contents import Contents


class Summary(msgspec.Struct):
    """A job's counts. An ended job's are in job.json, so that listing it opens none of its logs."""

    instrumented: bool = False
    lines: int = 0
    evicted: int = 0
    dropped: int = 0
    torn: int = 0
    dropped_exact: bool = True
    errors_complete: bool = True
    heap_complete: bool = True
    reserved_bytes: int = 0
    problems: list[str] = msgspec.field(default_factory=list)
    watched: bool | None = None


def summarize(
    contents: Contents, segment: _native.Segment | None, state: State, was_idle: bool = False
) -> Summary:
    totals = [ring.totals() for ring in contents.logs]
    closed = bool(segment and segment.closed())
    # Otherwise it may have detached with a kernel running, or have died of a fault.
    stopped = closed or was_idle or bool(segment and segment.context_dead())

    def counted_all(ring: int) -> bool:
        if not segment or segment.corrupt(ring) or (state == "exited" and not stopped):
            return False
        # Drops are counted on the device, and only a clean close is sure to send the count.
        return closed or not segment.overflowed(ring)

    def complete(ring: int) -> bool:
        return counted_all(ring) and not totals[ring].lost

    printed = totals[layout.PRINT_RING]
    errors = complete(layout.FAILURE_RING) and complete(layout.NOTE_RING)
    return Summary(
        instrumented=bool(contents.sites),
        lines=printed.records,
        evicted=contents.logs[layout.PRINT_RING].evicted(),
        dropped=printed.lost,
        torn=printed.torn,
        dropped_exact=counted_all(layout.PRINT_RING) and not printed.torn,
        errors_complete=errors and (stopped or state == "running"),
        heap_complete=complete(layout.HEAP_RING),
        reserved_bytes=segment.heap_reserved() if segment else 0,
        problems=list(filter(None, segment.problems())) if segment else [],
        watched=contents.is_watched,
    )
