"""Getting what was stored to the disk, so that a power cut loses little."""

import asyncio
import time

import structlog

from hostcall.system import disk
from hostcall_service.store import files
from hostcall_service.store.catalog import Store
from hostcall_service.store.stored_job import StoredJob

_CLOCK_SLACK = 2.0  # file times are coarse

log = structlog.get_logger()


class Syncer:
    """Syncs the files that have changed, saves job.json, and frees the memory of idle jobs."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._synced: dict[StoredJob, tuple[object, float]] = {}  # a fingerprint, and when
        self._saving: asyncio.Task[None] | None = None

    def save(self) -> None:
        """Starts to write each job.json that eviction has changed."""
        if not self._saving or self._saving.done():
            self._saving = asyncio.create_task(self._save())

    async def _save(self) -> None:
        for file in self._store.unsaved():
            await asyncio.to_thread(file.save)

    async def sync(self) -> None:
        now = time.time() - _CLOCK_SLACK
        before = self._synced
        current = {job: job.fingerprint() for job in self._store.active()}
        last = {job: before.get(job, (None, 0.0)) for job in current}
        changed = {job: since for job, (seen, since) in last.items() if seen != current[job]}
        if changed:
            await asyncio.to_thread(self._sync, changed)
        self._synced = {job: (seen, now) for job, seen in current.items()}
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
        disk.sync(self._store.jobs_directory)
