"""One job in the store, from its attach to its removal. Several threads use it."""

from __future__ import annotations

import threading
import time
from collections.abc import Sequence
from pathlib import Path

import msgspec
import structlog

from hostcall import _native as layout
from hostcall.errors import HostcallError
from hostcall.wire.notes import Mark
from hostcall.wire.reports import State
from hostcall_service import _native, markers, record
from hostcall_service.books import Books
from hostcall_service.contents import Contents

_MAX_CLIENT_MARKS = 1024
_KEPT_MARKERS = 16_384  # groups, which is a warp each on the largest GPU

log = structlog.get_logger()


class StoredJob:
    def __init__(self, directory: Path, stored: record.Record) -> None:
        self.directory, self.record = directory, stored
        self.id = directory.name
        self.segment: _native.Segment | None = None
        self.doubts: set[str] = set()  # flags of the summary that reading the logs has disproved
        self._lock = threading.RLock()
        self._contents: Contents | None = None
        self._books: Books | None = None

    @property
    def rank(self) -> int | None:
        rank = self.record.identity.labels.get("rank", "")
        return int(rank) if rank.isdecimal() and len(rank) < 10 else None

    @property
    def run(self) -> tuple[int, str, str]:
        """The same for the attachments that a name means."""
        return self.record.uid, self.record.identity.run, self.record.identity.name

    @property
    def contents(self) -> Contents:
        with self._lock:
            self._contents = self._contents or Contents(self.directory, self.record.sequences)
            return self._contents

    def release(self) -> None:
        """Frees what can be read again from the files."""
        with self._lock:
            if self.record.state != "running":
                self._contents = self._books = None

    def catch_up_notes(self) -> None:
        if segment := self.segment:
            segment.catch_up_notes()

    def noted(self) -> Contents:
        """The contents, with the sites of every frame that was stored before this call."""
        self.catch_up_notes()
        contents = self.contents
        contents.read_notes()
        return contents

    def update_books(self, kin: Sequence[StoredJob] = ()) -> Books:
        """`kin` is from Store.kin: blocks outlive the attachment that made them."""
        ended = self.record.state != "running"
        with self._lock:
            heap = self.contents.logs[layout.HEAP_RING]
            books = self._books = self._books or Books(heap)
        with books.lock:
            end = heap.end()
            books.update(self.noted().sites, end)
            for later in kin:
                if (
                    ended
                    and later.record.started > self.record.started
                    and books.ledger.live_blocks()
                ):
                    books.follow(later.id, later.contents.logs[layout.HEAP_RING])
            if not books.exact():
                self.doubts.add("heap_complete")
        return books

    def books_are_behind(self) -> bool:
        return self.contents.logs[layout.HEAP_RING].end() > (self._books.end if self._books else 0)

    def add_mark(self, name: str) -> None:
        with self._lock:
            marks = [mark for mark in self.record.marks if mark.name != name]
            if len(marks) >= _MAX_CLIENT_MARKS:
                raise HostcallError(f"job {self.id} has {_MAX_CLIENT_MARKS} marks: reuse a name")
            logs = self.contents.logs
            positions = logs[layout.PRINT_RING].position(), logs[layout.HEAP_RING].position()
            changed = msgspec.structs.replace(self.record, marks=[*marks, Mark(name, *positions)])
            record.write(self.directory, changed)
            self.record = changed

    def summary(self) -> record.Summary:
        running = self.record.state == "running"
        summary = self._summarize(self.segment, "running") if running else self.record.summary
        return msgspec.structs.replace(summary, **dict.fromkeys(tuple(self.doubts), False))

    def where(self) -> list[markers.Group]:
        if not (segment := self.segment):
            return self.record.markers
        if segment.closed():  # no kernel was left running
            return []
        return markers.groups(segment, self.noted(), self.record.identity.clock_offset)

    def begin_draining(self, descriptor: int) -> _native.Segment:
        with self._lock:
            unique, shift = bytes.fromhex(self.record.uuid), self.record.identity.shift
            self.segment = _native.Segment(descriptor, shift, unique, self.contents.logs)
            if self.record.state != "running":  # it was given up too soon
                self._save(state="running", ended=None)
            return self.segment

    def end(self, detached: bool) -> None:
        assert self.segment is not None
        self.segment.finish()
        self._end("exited" if detached or self.segment.closed() else "lost", self.segment)

    def end_unseen(self) -> None:
        """It ended while no daemon ran, and its segment went with it."""
        self._end("lost", None)

    def _end(self, state: State, segment: _native.Segment | None) -> None:
        summary, last = self._summarize(segment, state), self.where()[:_KEPT_MARKERS]
        with self._lock:
            sequences = tuple(ring.totals().sequence for ring in self.contents.logs)
            self._save(
                state=state, ended=time.time(), summary=summary, sequences=sequences, markers=last
            )
            self.segment = None
            self.release()

    def _save(self, **changes: object) -> None:
        self.record = msgspec.structs.replace(self.record, **changes)
        try:
            record.write(self.directory, self.record)
        except OSError as error:
            log.error("cannot save a job's state", job=self.id, reason=str(error))

    def _summarize(self, segment: _native.Segment | None, state: State) -> record.Summary:
        contents = self.noted()
        totals = [ring.totals() for ring in contents.logs]
        problems = segment.problems() if segment else []
        closed = bool(segment and segment.closed())
        # Otherwise it may have detached with a kernel running, or have died of a fault.
        stopped = closed or bool(segment and segment.context_dead())

        def counted_all(ring: int) -> bool:
            if not segment or problems or (state == "exited" and not stopped):
                return False
            # Drops are counted on the device, and only a clean close is sure to send the count.
            return closed or not segment.overflowed(ring)

        def complete(ring: int) -> bool:
            return counted_all(ring) and not totals[ring].lost

        printed = totals[layout.PRINT_RING]
        return record.Summary(
            instrumented=bool(contents.sites),
            lines=printed.records,
            dropped=printed.lost,
            torn=printed.torn,
            dropped_exact=counted_all(layout.PRINT_RING) and not printed.torn,
            errors_complete=complete(layout.FAILURE_RING) and (stopped or state == "running"),
            heap_complete=complete(layout.HEAP_RING),
            reserved_bytes=segment.heap_reserved() if segment else 0,
            problems=problems,
        )
