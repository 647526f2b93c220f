"""The jobs that one process has made on one device. They share a heap, and their time marks."""

from __future__ import annotations

import threading
import time

from hostcall_service.store.later_frees import FreeIndex
from hostcall_service.store.stored_job import StoredJob


class Siblings:
    """The jobs of one heap, and what has been worked out from all of them, since a report asks
    about each in turn. The event loop adds and removes jobs while other threads read."""

    def __init__(self, in_use: dict[Siblings, float]) -> None:
        self.jobs: list[StoredJob] = []  # oldest first
        self.running: frozenset[StoredJob] = frozenset()
        self.version = 0  # rises when one comes, ends or goes, or gets a client's mark
        self.last_mark: tuple[str, int, StoredJob | None] | None = None  # for time_marks.find
        self.lock = threading.RLock()  # over the index, and taken before any job's ledger
        self._in_use = in_use  # those that hold an index, with the time of its last use
        self._index: FreeIndex | None = None

    def add(self, job: StoredJob) -> None:
        self.jobs.append(job)
        self.changed(job)

    def remove(self, job: StoredJob) -> None:
        self.jobs = self.jobs.copy()  # since a reader may be going through them
        self.jobs.remove(job)
        self.running -= {job}
        self.version += 1
        self.release()

    def changed(self, job: StoredJob) -> None:
        self.version += 1  # first, so that a reader finds the job's marks one way or the other
        if job.running:
            self.running |= {job}
        else:
            self.running -= {job}

    def index(self) -> FreeIndex:
        """The index of frees, up to date with all that is stored. Hold `lock` while it is in
        use."""
        self._in_use[self] = time.monotonic()
        index = self._index
        jobs = self.jobs
        if not index or index.jobs is not jobs:
            index = self._index = FreeIndex(jobs)
        index.catch_up()
        return index

    def release(self) -> None:
        """Frees what can be read again from the files."""
        self._in_use.pop(self, None)
        self._index = None
