"""One job in the store. ingest/lifecycle.py changes its state, and retention/ shrinks its files."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from hostcall_service import _native
from hostcall_service.store import files
from hostcall_service.store.contents import Contents
from hostcall_service.store.metadata import Metadata, MetadataFile
from hostcall_service.store.summary import Summary, summarize


@dataclass
class SharedState:
    """What the jobs of one store share."""

    live_blocks: int  # the most in one job's ledger
    opened: dict[StoredJob, float] = field(default_factory=dict)  # with the time of last use
    unsaved: set[MetadataFile] = field(default_factory=set)  # that are out of date on the disk


class StoredJob:
    """The way to a job's metadata, contents and sizes. Several threads use it."""

    def __init__(self, directory: Path, meta: Metadata, shared: SharedState) -> None:
        self.id = directory.name
        self.directory = directory
        self.meta_file = MetadataFile(directory, meta, shared.unsaved)
        self.segment: _native.Segment | None = None  # while it is being drained
        self.shared: dict[str, int] = {}  # the descriptors of shared_files.py, by their names
        self.stop: Callable[[bool], None] | None = None  # sends attach.Stop, if it knows that
        self.sizes = meta.sizes  # as last measured
        self.checkpoint_wanted = False
        self.checkpoint_tried = 0  # the offset in the heap log
        # Over its state and its files. Never held through a sync, since eviction waits for it.
        self.lock = threading.RLock()
        self._shared = shared
        self._incomplete: dict[str, str | None] = {}  # flags of the summary, and the reasons
        self._measured: object = None  # the fingerprint that `sizes` belongs to
        self._contents: Contents | None = None

    @property
    def meta(self) -> Metadata:
        return self.meta_file.current

    @property
    def running(self) -> bool:
        return self.meta_file.current.state == "running"

    @property
    def rank(self) -> int | None:
        rank = self.meta.identity.labels.get("rank", "")
        return int(rank) if rank.isdecimal() and len(rank) < 10 else None

    @property
    def run(self) -> tuple[int, str, str]:
        """A key that is the same for all the jobs of a run."""
        meta = self.meta
        return meta.uid, meta.identity.run, meta.identity.name

    @property
    def contents(self) -> Contents:
        """Its logs and what is made from them, which are opened on first use."""
        self._shared.opened[self] = time.monotonic()
        if contents := self._contents:
            return contents
        with self.lock:
            self._contents = self._contents or Contents(
                self.directory, self.meta.sequences, self._shared.live_blocks
            )
            return self._contents

    def contents_with_notes(self) -> Contents:
        """The contents, with the sites of every frame that was stored before this call."""
        if segment := self.segment:
            segment.catch_up_notes()
        contents = self.contents
        if not contents.read_notes():
            reason = "some of its sites, marks or error counts are missing"
            self.set_incomplete("errors_complete", reason)
        return contents

    def release(self) -> None:
        """Frees an ended job's contents, which can be read again from the files."""
        with self.lock:
            if not self.running:
                self._shared.opened.pop(self, None)
                self._contents = None

    def set_incomplete(self, flag: str, reason: str | None = None) -> None:
        """Turns off a flag of the summary, because reading the logs has found records missing."""
        self._incomplete = self._incomplete | {flag: reason or self._incomplete.get(flag)}

    def summary(self) -> Summary:
        segment = self.segment
        meta = self.meta
        summary = meta.summary
        if meta.state == "running":
            summary = summarize(self.contents_with_notes(), segment, "running")
        if not (flags := self._incomplete):
            return summary
        problems = [*summary.problems, *filter(None, flags.values())]
        return msgspec.structs.replace(summary, problems=problems, **dict.fromkeys(flags, False))

    def fingerprint(self) -> object:
        """A value that changes whenever the job's files grow, or its end becomes known."""
        contents = self._contents if self.segment else None
        return (
            self.meta.ended,
            self.meta.run_end,
            contents and [ring.end() for ring in contents.logs],
        )

    def refresh_sizes(self) -> None:
        """Measures the files, unless they cannot have changed."""
        with self.lock, contextlib.suppress(FileNotFoundError):  # it has been removed
            fingerprint = self.fingerprint()
            if fingerprint != self._measured or self.checkpoint_wanted or not self.segment:
                self._measured = fingerprint
                self.measure()

    def measure(self) -> None:
        """Sets `sizes` from the files. Hold the lock."""
        self.sizes = files.measure(self.directory)
        if not self.running and self.sizes != self.meta.sizes:
            self.meta_file.change(sizes=self.sizes)
            self.meta_file.save_later()  # not now, since kernels may be waiting for this eviction
