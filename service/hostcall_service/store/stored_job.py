"""One job in the store, from its attach to its removal. Several threads use it."""

from __future__ import annotations

import contextlib
import threading
import time
from dataclasses import dataclass, field
from pathlib import Path

import msgspec
import structlog

from hostcall import _native as layout
from hostcall.errors import HostcallError
from hostcall.wire.notes import Mark
from hostcall.wire.reports import State
from hostcall_service import _native
from hostcall_service.store import files, metadata, warp_markers
from hostcall_service.store.contents import Contents
from hostcall_service.store.summary import Summary, summarize

_MAX_CLIENT_MARKS = 1024
_LEAST_CHUNK_BYTES = 8 << 10  # ending a smaller one early would free nothing

log = structlog.get_logger()


@dataclass
class Shelf:
    """What the jobs of one store share."""

    live_blocks: int
    opened: dict[StoredJob, float] = field(default_factory=dict)  # with the time of last use
    unsaved: set[StoredJob] = field(default_factory=set)  # whose job.json is out of date


class StoredJob:
    def __init__(self, directory: Path, stored: metadata.Record, shelf: Shelf) -> None:
        self.directory, self.record, self._shelf = directory, stored, shelf
        self.id = directory.name
        self.segment: _native.Segment | None = None
        self.sizes = stored.sizes
        self.checkpoint_wanted = False
        self.checkpoint_tried = 0  # the offset in the heap log
        self._doubts: dict[str, str | None] = {}
        self._measured: object = None
        self._save_failed = False
        self._lock = threading.RLock()  # never held through a sync, since eviction waits for it
        self._saving = threading.Lock()  # over job.json, and taken before the other
        self._contents: Contents | None = None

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
        self._shelf.opened[self] = time.monotonic()
        if contents := self._contents:
            return contents
        with self._lock:
            self._contents = self._contents or Contents(
                self.directory, self.record.sequences, self._shelf.live_blocks
            )
            return self._contents

    def release(self) -> None:
        """Frees what can be read again from the files."""
        with self._lock:
            if self.record.state != "running":
                self._shelf.opened.pop(self, None)
                self._contents = None

    def stamp(self) -> object:
        """Changes whenever the job's files grow."""
        contents = self._contents if self.segment else None
        return self.record.ended, contents and [ring.end() for ring in contents.logs]

    def noted(self) -> Contents:
        """The contents, with the sites of every frame that was stored before this call."""
        if segment := self.segment:
            segment.catch_up_notes()
        contents = self.contents
        if not contents.read_notes():
            self.doubt("errors_complete", "some of its sites, marks or error counts are missing")
        return contents

    def doubt(self, flag: str, problem: str | None = None) -> None:
        """Reading the logs has disproved a flag of the summary."""
        self._doubts = self._doubts | {flag: problem or self._doubts.get(flag)}

    def add_mark(self, name: str) -> None:
        with self._saving:
            marks = [mark for mark in self.record.marks if mark.name != name]
            if len(marks) >= _MAX_CLIENT_MARKS:
                raise HostcallError(f"job {self.id} has {_MAX_CLIENT_MARKS} marks: reuse a name")
            logs = self.contents.logs
            positions = logs[layout.PRINT_RING].position(), logs[layout.HEAP_RING].position()
            marks.append(Mark(name, *positions, time.time()))
            metadata.write(self.directory, msgspec.structs.replace(self.record, marks=marks))
            with self._lock:
                self._change(marks=marks)
        files.sync(self.directory)

    def summary(self) -> Summary:
        segment, stored = self.segment, self.record
        running = stored.state == "running"
        summary = summarize(self.noted(), segment, "running") if running else stored.summary
        if not (doubts := self._doubts):
            return summary
        problems = [*summary.problems, *filter(None, doubts.values())]
        return msgspec.structs.replace(summary, problems=problems, **dict.fromkeys(doubts, False))

    def where(self) -> list[warp_markers.Group]:
        if not (segment := self.segment):
            return warp_markers.read(self.directory)
        if segment.closed():  # no kernel was left running
            return []
        return warp_markers.groups(segment, self.noted(), self.record.identity.clock_offset)

    def begin_draining(
        self, memfd: int, limits: _native.JobLimits, allowance: _native.Allowance
    ) -> _native.Segment:
        with self._lock:
            shift = self.record.identity.shift
            segment = _native.Segment(memfd, shift, limits, self.contents.logs, allowance)
            self.segment = segment
            given_up = self.record.state != "running"  # too soon
            self._change(state="running", ended=None)
        if given_up:
            self._save()
        return segment

    def end(self, detached: bool) -> None:
        assert self.segment is not None
        self.segment.finish()
        with contextlib.suppress(OSError):  # on a full disk
            warp_markers.write(self.directory, self.where())
        self._end("exited" if detached or self.segment.closed() else "lost", self.segment)

    def end_unseen(self) -> None:
        """It ended while no daemon ran, and its segment went with it."""
        self._end("lost", None)

    def measure(self) -> None:
        with self._lock, contextlib.suppress(FileNotFoundError):  # it has been removed
            stamp = self.stamp()
            if stamp != self._measured or self.checkpoint_wanted or not self.segment:
                self._measured = stamp
                self._remeasure()

    def spare_bytes(self) -> int:
        """What eviction could take, now or after a checkpoint."""
        sizes = self.sizes
        covered = sizes.heap_start < sizes.checkpoint
        heap = sizes.heap and (covered or self.checkpoint_wanted or self._checkpoint_may_help())
        return sizes.output + (sizes.heap if heap else 0)

    def evict_output(self) -> int:
        """Deletes the oldest chunk, and returns its size."""
        return self._evict(layout.PRINT_RING, 1 << 62) if self.sizes.output else 0

    def evict_heap(self) -> int:
        """Deletes a chunk that a checkpoint covers and returns its size, or asks for one."""
        sizes = self.sizes
        covered = sizes.heap_start < sizes.checkpoint
        freed = self._evict(layout.HEAP_RING, sizes.checkpoint) if covered else 0
        if not freed and sizes.heap and self._checkpoint_may_help():
            self.checkpoint_wanted = True
        return freed

    def evict_newest(self) -> int:
        """A running job keeps the chunks that it is writing, so this begins new ones first."""
        if not (segment := self.segment):
            return 0
        self.measure()
        sizes = self.sizes
        if sizes.output > _LEAST_CHUNK_BYTES and segment.start_chunk(layout.PRINT_RING):
            return self.evict_output()
        writing = sizes.heap_end - sizes.heap_last
        if writing > _LEAST_CHUNK_BYTES and not self.checkpoint_wanted:
            segment.start_chunk(layout.HEAP_RING)
            self.measure()
        return self.evict_heap()

    def save_if_unsaved(self) -> None:
        if self in self._shelf.unsaved:
            self._save()

    def _checkpoint_may_help(self) -> bool:
        sizes = self.sizes
        evictable = sizes.heap_last if self.record.state == "running" else sizes.heap_end
        return evictable > max(self.checkpoint_tried, sizes.checkpoint)

    def _evict(self, ring: int, end: int) -> int:
        with self._lock:
            evicting, finished = self.contents.logs[ring], self.record.state != "running"
            freed = evicting.evict(end, finished)
            if finished and ring == layout.PRINT_RING:
                summary = self.record.summary
                evicted = min(evicting.evicted(), summary.lines)
                self._change(summary=msgspec.structs.replace(summary, evicted=evicted))
            self._remeasure()
            return freed

    def _remeasure(self) -> None:
        self.sizes = files.measure(self.directory)
        if self.record.state != "running" and self.sizes != self.record.sizes:
            self._shelf.unsaved.add(self)  # kernels wait for eviction, and a save for the disk

    def _end(self, state: State, segment: _native.Segment | None) -> None:
        contents = self.noted()
        with self._lock:
            if self.segment is not segment:  # it has come back after all
                return
            summary = summarize(contents, segment, state)  # in the lock, so it misses no eviction
            sequences = tuple(ring.totals().sequence for ring in self.contents.logs)
            self.sizes = files.measure(self.directory)
            self._change(state=state, ended=time.time(), summary=summary, sequences=sequences)
            self.segment = None
        self._save()

    def _change(self, **changes: object) -> None:
        """Hold the lock."""
        self.record = msgspec.structs.replace(self.record, **changes)

    def _save(self) -> None:
        with self._saving:
            with self._lock:
                self._shelf.unsaved.discard(self)  # first, so that a later change is saved too
                self._change(sizes=self.sizes)
            try:
                metadata.write(self.directory, self.record)
            except FileNotFoundError:  # it has been removed
                pass
            except OSError as error:
                if not self._save_failed:
                    log.error("cannot save a job's state", job=self.id, reason=str(error))
                self._save_failed = True
                return self._shelf.unsaved.add(self)
            self._save_failed = False
