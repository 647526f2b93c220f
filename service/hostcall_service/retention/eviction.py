"""What goes when the store is full. It reads and deletes files, so it runs off the event loop.

The user who holds most gives first, and nobody gives who holds less than an equal share.
"""

from __future__ import annotations

import collections
import errno
import shutil
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

import structlog

from hostcall_service import _native
from hostcall_service.retention import chunks
from hostcall_service.store.files import Sizes
from hostcall_service.store.stored_job import StoredJob
from hostcall_service.system.config import Config

_ROUND_SECONDS = 0.5  # after which the room made so far is granted

log = structlog.get_logger()


@dataclass
class Outcome:
    """The store after one round of eviction."""

    used: dict[int, int] = field(default_factory=dict)  # by user
    limit: int = 0  # for output
    reserve: int = 0  # above that
    free: int = 0  # on the disk
    bound: int = _native.OVER_STORE_BYTES  # or the errno of the disk, if that sets the limit
    unfinished: bool = False  # the round ran out of time
    exhausted: bool = False  # the store is over its target, and nothing more can go now
    checkpointing: set[StoredJob] = field(default_factory=set)  # of which more can go after that
    deleting: int = 0  # bytes of jobs that are out of the store, and still on the disk
    to_delete: list[StoredJob] = field(default_factory=list)  # whole jobs
    evicted_bytes: int = 0

    @property
    def stuck(self) -> bool:
        """Whether nothing more can go, now or later."""
        return self.exhausted and not self.checkpointing

    def full_for(self, uid: int) -> int:
        """Zero while waiting may bring the user more room, and otherwise `bound`."""
        awaited = self.deleting or any(job.meta.uid == uid for job in self.checkpointing)
        return self.bound if self.exhausted and not awaited else 0

    def room(self, uid: int, writers: int) -> int:
        room = self.limit - sum(self.used.values()) - self.deleting
        room = min(room, room // writers)
        if not self.exhausted:
            return room
        # One who cannot give must not shut out the others, so they may go past the store's limit.
        share = self.limit // max(len(self.used), 1) - self.used.get(uid, 0)
        return max(room, min(share, self.free - self.reserve))


def make_room(
    users: Mapping[int, list[StoredJob]],
    store: Path,
    config: Config,
    disk_error: int,
    deleting: int,
) -> Outcome:
    """Evicts until the store is within its limits, or the round's time is up. Each user's jobs are
    oldest first. `disk_error` is the errno of a write that found the disk full, or zero."""
    outcome = Outcome(deleting=deleting)
    parts = [_UserPart(uid, jobs, outcome) for uid, jobs in users.items() if jobs]
    deadline = time.monotonic() + _ROUND_SECONDS
    for part in parts:
        part.keep_own_limits(config, deadline)

    def total() -> int:
        return sum(part.used for part in parts)

    free = 0 if disk_error else shutil.disk_usage(store).free
    capacity = min(config.store_bytes, total() + outcome.deleting + free)
    outcome.reserve = min(config.reserved_bytes, capacity // 4)
    outcome.limit = capacity - outcome.reserve
    target = outcome.limit - outcome.limit // 16  # the rest lets jobs write on in the meantime
    # Another program that fills the disk must not cost the sites and errors of every job.
    whole = capacity == config.store_bytes
    if disk_error or not whole:
        outcome.bound = disk_error or errno.ENOSPC
    giving = list(parts)
    while total() > target and not outcome.exhausted:
        largest = max(giving, key=lambda part: part.used, default=None)
        if largest is None or largest.used * len(parts) <= target:
            outcome.exhausted = True
        elif not largest.free_one(whole):
            giving.remove(largest)
        elif time.monotonic() > deadline:
            outcome.unfinished = True
            break
    outcome.used = {part.uid: part.used for part in parts}
    outcome.free = capacity - total() if disk_error else shutil.disk_usage(store).free
    outcome.exhausted |= outcome.limit <= 0
    return outcome


class _UserPart:
    """One user's part of the store."""

    def __init__(self, uid: int, jobs: list[StoredJob], outcome: Outcome) -> None:
        self.uid = uid
        self._outcome = outcome
        self._running = list[StoredJob]()
        self._ended = collections.deque[StoredJob]()
        for job in jobs:
            (self._running if job.running else self._ended).append(job)
        # Before measuring, so that a checkpoint is either awaited or seen.
        self._awaited = {job for job in jobs if job.checkpoint_wanted}
        outcome.checkpointing |= self._awaited
        for job in self._running:
            job.refresh_sizes()
        self._with_evictable = collections.deque(
            job for job in self._ended if chunks.evictable_bytes(job)
        )
        # Other threads measure jobs too, so these are the figures that the two sums were made of.
        self._totals = {job: job.sizes.total for job in jobs}
        self._evictables = {
            job: chunks.evictable_bytes(job) for job in (*self._with_evictable, *self._running)
        }
        self.used = sum(self._totals.values())
        self._evictable = sum(self._evictables.values())

    def keep_own_limits(self, config: Config, deadline: float) -> None:
        while len(self._ended) > config.user_jobs:
            self._delete_oldest()
        limit = config.job_output_bytes
        for job in (*self._with_evictable, *self._running):
            while (job.sizes.output > limit and self._evict(job, chunks.evict_output)) or (
                job.sizes.heap > limit and self._evict(job, chunks.evict_heap)
            ):
                if time.monotonic() > deadline:
                    self._outcome.unfinished = True
                    break

    def free_one(self, whole: bool) -> bool:
        """Frees one thing, if there is one. With `whole`, that may be an ended job."""
        may_delete = whole and bool(self._ended)
        if may_delete and self._evictable * 2 < self.used:
            return self._delete_oldest()
        while self._with_evictable:
            if self._evict_any(self._with_evictable[0]):
                return True
            self._with_evictable.popleft()
        running = sorted(self._running, key=lambda job: -chunks.evictable_bytes(job))
        if any(self._evict_any(job) for job in running):
            return True
        if self._awaited:  # which will cost less than what follows
            return False
        if any(self._evict(job, chunks.evict_newest) for job in running):
            return True
        return may_delete and not self._awaited and self._delete_oldest()

    def _evict_any(self, job: StoredJob) -> bool:
        """Evicts heap frames first, since those that a checkpoint covers take nothing from any
        report."""
        return self._evict(job, chunks.evict_heap) or self._evict(job, chunks.evict_output)

    def _evict(self, job: StoredJob, evict: Callable[[StoredJob], int]) -> bool:
        """Whether anything went. A job that is writing may be larger afterwards all the same."""
        freed = 0
        try:
            freed = evict(job)
        except FileNotFoundError:  # somebody has deleted its directory
            freed = job.sizes.total
            job.sizes = Sizes()
            self._outcome.to_delete.append(job)
        except OSError as error:
            log.error("cannot evict", job=job.id, reason=str(error))
        if job.checkpoint_wanted:
            self._awaited.add(job)
            self._outcome.checkpointing.add(job)
        self._count(job, job.sizes.total, chunks.evictable_bytes(job))
        self._outcome.evicted_bytes += freed
        return freed > 0

    def _delete_oldest(self) -> bool:
        """Puts the oldest ended job in `to_delete`, and counts its room as freed."""
        job = self._ended.popleft()
        if self._with_evictable and self._with_evictable[0] is job:
            self._with_evictable.popleft()
        self._outcome.to_delete.append(job)
        self._outcome.evicted_bytes += job.sizes.total
        self._outcome.deleting += job.sizes.total
        self._count(job, 0, 0)
        return True

    def _count(self, job: StoredJob, total: int, evictable: int) -> None:
        self.used += total - self._totals[job]
        self._evictable += evictable - self._evictables.get(job, 0)
        self._totals[job] = total
        self._evictables[job] = evictable
