"""What each control request does."""

from __future__ import annotations

import asyncio
import contextlib
import os
import shutil
import time
from pathlib import Path

import structlog

import hostcall
from hostcall.errors import HostcallError
from hostcall.wire import control
from hostcall.wire.reports import Status
from hostcall_service import _native, heap_reports, journal, pages, reports, users
from hostcall_service.polling import Polling
from hostcall_service.store import Store
from hostcall_service.stored_job import StoredJob

# A page this short takes less time to make than to hand to another thread.
_INLINE_BYTES = 4096

log = structlog.get_logger()


class Queries:
    def __init__(self, store: Store, polling: Polling, on_demand: bool) -> None:
        self._store, self._polling, self._on_demand = store, polling, on_demand
        self._started = time.time()

    async def answer(self, request: control.AnyRequest, uid: int) -> object:
        """A struct, a list of rows, a page as a tuple, or None."""
        match request:
            case control.Find():
                jobs = self._store.find(request, uid)
                return await asyncio.to_thread(lambda: [reports.job_info(job) for job in jobs])
            case control.GetStatus():
                return await self._status()
            case control.GetLogs():
                if not users.is_admin(uid):
                    raise HostcallError(f"the log is for root and the group {users.ADMIN_GROUP}")
                directory = self._store.directory
                return await asyncio.to_thread(journal.last_entries, directory, request.count)
        job = self._store.get(request.job, uid)
        if isinstance(request, control.Read):
            return await self._read(job, request, uid)
        kin = self._store.kin(job)
        match request:
            case control.Seek():
                return await asyncio.to_thread(pages.seek, job, kin, request)
            case control.GetErrors():
                return await asyncio.to_thread(reports.errors, job)
            case control.GetMarkers():
                return await asyncio.to_thread(reports.where, job)
            case control.GetAllocs():
                return await asyncio.to_thread(heap_reports.allocs, job, kin, request.by_launch)
            case control.GetLeaks():
                return await asyncio.to_thread(heap_reports.leaks, job, kin, request.since)
            case control.GetBlock():
                return await asyncio.to_thread(heap_reports.block, job, kin, request.address)
            case control.SetMark():
                await asyncio.to_thread(job.add_mark, request.name)
            case control.Remove():
                await asyncio.to_thread(shutil.rmtree, self._store.remove(job))
                log.info("job removed", job=job.id, uid=uid)
        return None

    async def _read(self, job: StoredJob, request: control.Read, uid: int) -> object:
        if request.wait:
            watched = [(job, request.cursor[1])]
            watched += ((self._store.get(other, uid), at) for other, at in request.others.items())
            await self._polling.until(
                lambda: any(pages.has_news(*w) for w in watched), request.wait
            )
            if pages.backlog(job, request.cursor) <= _INLINE_BYTES:
                return pages.read(job, request)
        return await asyncio.to_thread(pages.read, job, request)

    async def _status(self) -> Status:
        jobs = self._store.jobs()
        return Status(
            pid=os.getpid(),
            version=hostcall.__version__,
            home=str(self._store.directory),
            started=self._started,
            on_demand=self._on_demand,
            jobs=len(jobs),
            running=sum(job.record.state == "running" for job in jobs),
            store_format=_native.STORE_FORMAT,
            store_bytes=await asyncio.to_thread(_size, self._store.directory / "jobs"),
        )


def _size(directory: Path) -> int:
    total = 0
    for path in directory.glob("*/*"):
        with contextlib.suppress(FileNotFoundError):
            total += path.stat().st_size
    return total
