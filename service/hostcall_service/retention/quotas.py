"""Keeping the store within its limits: grants room to each user's jobs, and has it made."""

import asyncio
import contextlib
import os
import shutil
import time
from pathlib import Path

import structlog

from hostcall_service import _native
from hostcall_service.retention import eviction
from hostcall_service.retention.ledger_tasks import LedgerTasks
from hostcall_service.retention.syncing import Syncer
from hostcall_service.store.catalog import Store
from hostcall_service.system.config import Config
from hostcall_service.system.periodic import until_tick

_CHECK_SECONDS = 1.0  # while jobs write
_IDLE_SECONDS = 30.0  # while none does, since others may fill the disk
_STUCK_SECONDS = 0.1
_AWAITING_SECONDS = 0.02  # while a checkpoint or a deletion is under way
_REST_SECONDS_PER_JOB = 50e-6
_DELETERS = 4

log = structlog.get_logger()


class Retention:
    """Runs rounds of eviction, and after each tells the polling threads what they may write."""

    def __init__(self, store: Store, config: Config, syncer: Syncer, ledgers: LedgerTasks) -> None:
        self._store = store
        self._config = config
        self._syncer = syncer
        self._ledgers = ledgers
        self._wake = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
        self._due = asyncio.Event()
        self._loop = asyncio.get_running_loop()
        self._loop.add_reader(self._wake, self._woken)
        self._quotas: dict[int, _native.WriteQuota] = {}
        self._written: dict[int, int] = {}  # by each user, when the store was last measured
        # Output goes a chunk at a time, so a chunk must be small beside the limits.
        most = min(config.store_bytes, shutil.disk_usage(store.jobs_directory).total)
        chunk = min(most // 64, config.job_output_bytes // 8, _native.MAX_CHUNK_BYTES)
        self._chunk_bytes = max(chunk, 64 << 10)
        self._earliest_round = 0.0  # the loop's time from which a round may be requested
        self._requested: asyncio.TimerHandle | None = None
        self._deleting: dict[asyncio.Task[None], int] = {}  # jobs' files, and their bytes
        self._deleters = asyncio.Semaphore(_DELETERS)
        ledgers.on_checkpoint = self._due.set
        self.outcome = eviction.Outcome()
        self.evicted_bytes = 0

    def quota(self, uid: int) -> _native.WriteQuota:
        if uid not in self._quotas:
            notes = self._config.job_note_bytes
            self._quotas[uid] = _native.WriteQuota(self._wake, self._chunk_bytes, notes)
            self._due.set()
        self.request_round()
        return self._quotas[uid]

    def request_round(self) -> None:
        """Asks for a round soon, but not at once: each looks at every job, so in a large store one
        must do for many jobs that come and go."""
        if not self._requested:
            self._requested = self._loop.call_at(self._earliest_round, self._due.set)

    async def wait(self) -> None:
        """Returns when the next round is due."""
        if self.outcome.unfinished:
            return
        # A ring that has no room asks again at once.
        if self.outcome.stuck:
            await asyncio.sleep(_STUCK_SECONDS)
        elif self.outcome.exhausted or self.outcome.deleting:
            await asyncio.sleep(_AWAITING_SECONDS)
        began = time.monotonic()
        while not self._due.is_set():
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(until_tick(_CHECK_SECONDS)):
                    await self._due.wait()
            behind = self.outcome.exhausted or self.outcome.checkpointing
            if behind or self.spent() != self._written or time.monotonic() - began > _IDLE_SECONDS:
                return

    async def run_round(self) -> None:
        """Evicts what is over the limits, and grants each user the room that is left."""
        self._due.clear()
        if self._requested:
            self._requested.cancel()
            self._requested = None
        self._written = self.spent()  # before measuring, so that nothing goes uncounted
        disk_error = max((each.take_disk_error() for each in self._quotas.values()), default=0)
        users = self._store.by_user()
        directory = self._store.jobs_directory
        deleting = sum(self._deleting.values())
        outcome = await asyncio.to_thread(
            eviction.make_room, users, directory, self._config, disk_error, deleting
        )
        self._earliest_round = (
            self._loop.time() + sum(map(len, users.values())) * _REST_SECONDS_PER_JOB
        )
        if outcome.stuck != self.outcome.stuck:
            event = "the store is full" if outcome.stuck else "the store has room again"
            bound = "store_bytes" if outcome.bound == _native.OVER_STORE_BYTES else "the disk"
            log.warning(event, used=sum(outcome.used.values()), limit=outcome.limit, set_by=bound)
        self.outcome = outcome
        self.evicted_bytes += outcome.evicted_bytes
        self._syncer.save()
        for job in outcome.checkpointing:
            self._ledgers.start(job)
        for job in outcome.to_delete:
            if not job.running and not job.segment and self._store.has(job):
                task = asyncio.create_task(self._delete(self._store.remove(job)))
                self._deleting[task] = job.sizes.total
                task.add_done_callback(self._deleted)
                log.info("job deleted to make room", job=job.id, uid=job.meta.uid)

        writers = len({job.meta.uid for job in self._store.running()}) or 1
        step = min(outcome.limit // 32 // writers, self._config.job_output_bytes // 8)
        for uid, written in self._written.items():
            room = outcome.room(uid, writers)
            full = outcome.full_for(uid)
            self._quotas[uid].grant(written, room, outcome.reserve, max(step, 1), full)

    def close(self) -> None:
        self._loop.remove_reader(self._wake)  # quotas still write to it, so it stays open

    def spent(self) -> dict[int, int]:
        return {uid: quota.written() for uid, quota in self._quotas.items()}

    async def _delete(self, path: Path) -> None:
        """Deletes a job's files beside the rounds, which a slow disk must not hold up."""
        async with self._deleters:
            await asyncio.to_thread(shutil.rmtree, path, ignore_errors=True)

    def _deleted(self, task: asyncio.Task[None]) -> None:
        del self._deleting[task]
        self.request_round()

    def _woken(self) -> None:
        os.eventfd_read(self._wake)
        self._due.set()
