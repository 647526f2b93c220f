"""Which job a fault has come from. The driver gives it to every context of the process."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple, Protocol

if TYPE_CHECKING:
    from hostcall.interposer.companion.dumping import Dumping
    from hostcall.wire.jobs import notes


class Suspect(Protocol):
    """A job, as ContextJob is."""

    id: str
    context: int  # its handle

    def has_fault(self) -> bool: ...
    def has_fatal_record(self) -> bool: ...
    def has_unfinished_launch(self) -> bool: ...
    def name_frames(self) -> None: ...


class Share(NamedTuple):
    """One job's part in a fault. Of the jobs that it has ended, one tells of it."""

    status: int  # that the driver would have given with no dump
    tells: bool = False
    dumped: notes.Dumped | None = None
    others: Sequence[Suspect] = ()  # whose launches may be behind it too


class Suspects:
    """The jobs of one process that record their launches. Any thread may use it."""

    def __init__(self, dumping: Dumping | None) -> None:
        self._dumping = dumping
        self._lock = threading.Lock()
        self._jobs: list[Suspect] = []
        self._shares: dict[Suspect, Share] = {}

    def add(self, job: Suspect) -> None:
        with self._lock:
            self._jobs.append(job)

    def remove(self, job: Suspect) -> None:
        with self._lock:
            self._jobs.remove(job)
            self._shares.pop(job, None)

    def share_of(self, job: Suspect, status: int) -> Share:
        """For a job whose context has that fault."""
        with self._lock:
            if job not in self._shares:
                self._divide(job, status)
            return self._shares[job]

    def _divide(self, first: Suspect, status: int) -> None:
        others = (job for job in self._jobs if job is not first and job not in self._shares)
        ended = [first, *(job for job in others if job.has_fault())]
        dumped, context = None, 0
        if self._dumping:
            dumped, status, context = self._dumping.examine(status)
        teller, *also = (
            [job for job in ended if job.context == context]
            or [job for job in ended if job.has_fatal_record()][:1]
            or [job for job in ended if job.has_unfinished_launch()]
            or [first]
        )
        self._shares |= dict.fromkeys(ended, Share(status))
        self._shares[teller] = Share(status, True, dumped, also)
