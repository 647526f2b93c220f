"""The allocation tables of jobs that ended as their process exits, whose destructors still free."""

import asyncio
import contextlib
import os

from hostcall.wire.layouts import allocation_table
from hostcall_service.store.shared_files import ALLOCATIONS
from hostcall_service.store.stored_job import StoredJob
from hostcall_service.system.workers import Workers

_LONGEST_SECONDS = 60.0
_MOST_JOBS = 256


class Exiting:
    """Keeps such tables open, and saves them again when the process has gone."""

    def __init__(self, workers: Workers) -> None:
        self._workers = workers
        self._tasks: dict[StoredJob, tuple[asyncio.Task[None], asyncio.Event]] = {}

    def take(self, job: StoredJob, pidfd: int | None) -> None:
        """Closes the job's allocation table and `pidfd`, now or later."""
        descriptor = job.shared.get(ALLOCATIONS.name)
        is_open = (
            descriptor is not None
            and not allocation_table.head_of(descriptor).flags & allocation_table.IS_FINAL
        )
        if pidfd is not None and is_open and len(self._tasks) < _MOST_JOBS:
            gone = asyncio.Event()
            self._tasks[job] = asyncio.create_task(self._follow(job, pidfd, gone)), gone
            return
        ALLOCATIONS.forget(job)
        if pidfd is not None:
            os.close(pidfd)

    async def close(self) -> None:
        for _, gone in self._tasks.values():
            gone.set()
        await asyncio.gather(*(task for task, _ in self._tasks.values()))

    async def _follow(self, job: StoredJob, pidfd: int, gone: asyncio.Event) -> None:
        loop = asyncio.get_running_loop()
        loop.add_reader(pidfd, gone.set)
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(gone.wait(), _LONGEST_SECONDS)
        loop.remove_reader(pidfd)
        os.close(pidfd)
        try:
            await self._workers.run(("end", job.meta.uid), _save, job)
        finally:
            ALLOCATIONS.forget(job)
            del self._tasks[job]


def _save(job: StoredJob) -> None:
    with contextlib.suppress(OSError):  # it has been removed, or the disk is full
        ALLOCATIONS.save(job)
        job.refresh_sizes()
