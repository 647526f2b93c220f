"""Updating ledgers in the background, so that reports are quick and old heap frames can go."""

import asyncio
from collections.abc import Callable

import structlog

from hostcall_service.store import ledger_updates
from hostcall_service.store.catalog import Store
from hostcall_service.store.stored_job import StoredJob
from hostcall_service.system.workers import Workers

log = structlog.get_logger()


class LedgerTasks:
    """Runs at most one task for each job, which updates its ledger and may write a checkpoint."""

    def __init__(self, store: Store, workers: Workers) -> None:
        self._store = store
        self._workers = workers
        self._tasks: dict[StoredJob, asyncio.Task[None]] = {}
        self.on_checkpoint: Callable[[], None] = lambda: None

    async def start_where_behind(self) -> None:
        for job in self._store.running():
            if job.segment and job.contents.ledger.behind():
                self.start(job)

    def start(self, job: StoredJob) -> None:
        if job not in self._tasks:
            self._tasks[job] = asyncio.create_task(self._update(job))

    async def _update(self, job: StoredJob) -> None:
        kind = ("ledger", job.meta.uid)
        try:
            behind = True
            while behind and not job.checkpoint_wanted:
                behind = await self._workers.run(kind, ledger_updates.advance, job)
            if job.checkpoint_wanted:
                siblings = self._store.siblings(job)
                await self._workers.run(kind, ledger_updates.checkpoint, job, siblings)
                self.on_checkpoint()
        except Exception:
            if self._store.has(job):
                log.exception("cannot update a job's ledger", job=job.id)
        finally:
            del self._tasks[job]
