"""What goes when the store is full. It reads and deletes files, so it runs off the event loop.

The user who holds most gives first, and nobody gives who holds less than an equal share.
"""

from __future__ import annotations

import collections
import functools
import shutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

import structlog

from hostcall_service.config import Config
from hostcall_service.files import Sizes
from hostcall_service.stored_job import StoredJob

log = structlog.get_logger()


@dataclass
class Outcome:
    used: dict[int, int] = field(default_factory=dict)  # by user
    limit: int = 0  # for output
    reserve: int = 0  # above that
    free: int = 0  # on the disk
    stuck: bool = False  # the store is over its mark, and nothing more can go now
    checkpointing: set[StoredJob] = field(default_factory=set)  # of which more can go after that
    doomed: list[StoredJob] = field(default_factory=list)  # to be deleted whole
    evicted_bytes: int = 0

    def room(self, uid: int, writers: int) -> int:
        room = self.limit - sum(self.used.values())
        room = min(room, room // writers)
        if not self.stuck:
            return room
        # One who cannot give must not shut out the others, so they may go past the store's limit.
        share = self.limit // max(len(self.used), 1) - self.used.get(uid, 0)
        return max(room, min(share, self.free - self.reserve))


def make_room(
    users: Mapping[int, list[StoredJob]], store: Path, config: Config, refused: bool
) -> Outcome:
    """Each user's jobs are oldest first. `refused` says that the disk has turned a write away."""
    outcome = Outcome()
    holders = [_Holder(uid, jobs, outcome) for uid, jobs in users.items() if jobs]
    for holder in holders:
        holder.keep_own_limits(config)

    total = sum(holder.used for holder in holders)
    capacity = min(config.store_bytes, total + (0 if refused else shutil.disk_usage(store).free))
    outcome.reserve = min(config.reserved_bytes, capacity // 4)
    outcome.limit = capacity - outcome.reserve
    mark = outcome.limit - outcome.limit // 16  # the rest lets jobs write on in the meantime
    # Another program that fills the disk must not cost the sites and errors of every job.
    whole = capacity == config.store_bytes
    giving = list(holders)
    while total > mark and not outcome.stuck:
        largest = max(giving, key=lambda holder: holder.used, default=None)
        if largest is None or largest.used * len(holders) <= mark:
            outcome.stuck = True
        elif freed := largest.give(whole):
            total -= freed
        else:
            giving.remove(largest)
    outcome.used = {holder.uid: holder.used for holder in holders}
    outcome.free = capacity - total if refused else shutil.disk_usage(store).free
    outcome.stuck |= outcome.limit <= total
    return outcome


class _Holder:
    """One user's part of the store."""

    def __init__(self, uid: int, jobs: list[StoredJob], outcome: Outcome) -> None:
        self.uid, self._outcome = uid, outcome
        self._running, self._ended = list[StoredJob](), collections.deque[StoredJob]()
        for job in jobs:
            (self._running if job.record.state == "running" else self._ended).append(job)
        for job in self._running:
            job.measure()
        self._with_spare = collections.deque(job for job in self._ended if job.spare_bytes())
        self.used = sum(job.sizes.total for job in jobs)
        self._spare = sum(job.spare_bytes() for job in (*self._with_spare, *self._running))

    def keep_own_limits(self, config: Config) -> None:
        while len(self._ended) > config.user_jobs:
            self._doom_oldest()
        limit = config.job_output_bytes
        for job in (*self._with_spare, *self._running):
            if job.sizes.output > limit:
                self._evict(job, functools.partial(job.evict_output, keep=limit))
            if job.sizes.heap > limit:
                self._evict(job, job.evict_heap)

    def give(self, whole: bool) -> int:
        """Frees one thing, and returns its size. With `whole`, that may be an ended job."""
        if whole and self._ended and self._spare * 2 < self.used:
            return self._doom_oldest()
        while self._with_spare:
            if freed := self._evict_any(self._with_spare[0]):
                return freed
            self._with_spare.popleft()
        for job in sorted(self._running, key=lambda job: -job.spare_bytes()):
            if freed := self._evict_any(job):
                return freed
        return 0

    def _evict_any(self, job: StoredJob) -> int:
        """Heap frames that a checkpoint covers take nothing from any report."""
        return self._evict(job, job.evict_heap) or self._evict(job, job.evict_output)

    def _evict(self, job: StoredJob, evict: Callable[[], None]) -> int:
        total, spare = job.sizes.total, job.spare_bytes()
        try:
            evict()
        except FileNotFoundError:  # somebody has deleted its directory
            job.sizes = Sizes()
            self._outcome.doomed.append(job)
        except OSError as error:
            log.error("cannot evict", job=job.id, reason=str(error))
        if job.checkpoint_wanted:
            self._outcome.checkpointing.add(job)
        freed = max(total - job.sizes.total, 0)
        self.used += job.sizes.total - total
        self._spare += job.spare_bytes() - spare
        self._outcome.evicted_bytes += freed
        return freed

    def _doom_oldest(self) -> int:
        job = self._ended.popleft()
        if self._with_spare and self._with_spare[0] is job:
            self._with_spare.popleft()
        self._outcome.doomed.append(job)
        self._outcome.evicted_bytes += job.sizes.total
        self.used -= job.sizes.total
        self._spare -= job.spare_bytes()
        return job.sizes.total or 1
