"""The work that runs behind the drain: the books, checkpoints, syncing, and freeing memory."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable

import structlog

from hostcall_service.store import files, ledger_updates
from hostcall_service.store.catalog import Store
from hostcall_service.store.stored_job import StoredJob
from hostcall_service.system.workers import Workers

_CLOCK_SLACK = 2.0  # file times are coarse

log = structlog.get_logger()


class Upkeep:
    def __init__(self, store: Store, workers: Workers) -> None:
        self._store, self._workers = store, workers
        self._keeping: dict[StoredJob, asyncio.Task[None]] = {}
        self._synced: dict[StoredJob, tuple[object, float]] = {}  # a stamp, and when
        self._saving: asyncio.Task[None] | None = None
        self.on_checkpoint: Callable[[], None] = lambda: None

    async def keep_books(self) -> None:
        for job in self._store.running():
            if job.segment and job.contents.books.behind():
                self.keep(job)

    def keep(self, job: StoredJob) -> None:
        """Starts on the job's books, with a checkpoint if eviction has asked for one."""
        if job not in self._keeping:
            self._keeping[job] = asyncio.create_task(self._keep(job))

    async def _keep(self, job: StoredJob) -> None:
        lane = ("books", job.record.uid)
        try:
            while not job.checkpoint_wanted and await self._workers.run(
                lane, ledger_updates.advance, job
            ):
                pass
            if job.checkpoint_wanted:
                siblings = self._store.siblings(job)
                await self._workers.run(lane, ledger_updates.checkpoint, job, siblings)
                self.on_checkpoint()
        except Exception:
            if self._store.with_uuid(job.record.uuid):
                log.exception("cannot keep a job's books", job=job.id)
        finally:
            del self._keeping[job]

    def save(self) -> None:
        """Starts to write the records that eviction has changed."""
        if not self._saving or self._saving.done():
            self._saving = asyncio.create_task(self._save())

    async def _save(self) -> None:
        for job in self._store.unsaved():
            await asyncio.to_thread(job.save_if_unsaved)

    async def sync(self) -> None:
        now, before = time.time() - _CLOCK_SLACK, self._synced
        stamps = {job: job.stamp() for job in self._store.active()}
        last = {job: before.get(job, (None, 0.0)) for job in stamps}
        changed = {job: since for job, (stamp, since) in last.items() if stamp != stamps[job]}
        if changed:
            await asyncio.to_thread(self._sync, changed)
        self._synced = {job: (stamp, now) for job, stamp in stamps.items()}
        await self._save()
        for job in self._store.idle_jobs():
            await asyncio.to_thread(job.release)  # a large ledger takes a while to free
        for siblings in self._store.idle_siblings():
            await asyncio.to_thread(siblings.release)

    def _sync(self, changed: dict[StoredJob, float]) -> None:
        for job, since in changed.items():
            try:
                files.sync_changes(job.directory, since)
            except OSError as error:
                log.error("cannot sync a job", job=job.id, reason=str(error))
        files.sync(self._store.jobs_directory)
