"""The jobs that an earlier daemon left running. Each comes back in one of three ways: from the
service manager's descriptor store, by attaching again, or as a spool file. Otherwise it is lost."""

import asyncio
import contextlib
import os
import select
import time
from pathlib import Path

import structlog

from hostcall.errors import HostcallError
from hostcall.wire.homes.home import Home
from hostcall.wire.jobs import spool
from hostcall_service.ingest import lifecycle, segments
from hostcall_service.ingest.live_jobs import (
    SHARED_FILES,
    STORED_PROCESS,
    STORED_SEGMENT,
    LiveJob,
    LiveJobs,
)
from hostcall_service.ingest.polling import Polling, is_ready
from hostcall_service.store.catalog import Store
from hostcall_service.store.stored_job import StoredJob
from hostcall_service.system.systemd import ServiceManager
from hostcall_service.system.workers import Workers

_REATTACH_SECONDS = 10.0
_DRAFT_SECONDS = 3600.0  # after which a spool file that was never finished is deleted

log = structlog.get_logger()


class Recovery:
    """Takes back the jobs of an earlier daemon, and marks as lost those that do not come."""

    def __init__(
        self, home: Home, store: Store, live_jobs: LiveJobs, polling: Polling, workers: Workers
    ) -> None:
        self._store = store
        self._live_jobs = live_jobs
        self._polling = polling
        self._workers = workers
        self._started = time.monotonic()
        self._awaited = store.running()
        self._unreadable: set[str] = set()  # spool files, which are kept for the operator
        self._spool = spool.directory(home)
        self._spool.mkdir(exist_ok=True)
        # Users may add files, and neither list nor delete each other's.
        self._spool.chmod(0o1733 if home.system else 0o700)

    async def start(self, manager: ServiceManager) -> None:
        """Takes back the jobs whose descriptors the service manager has kept."""
        kept = {name: number for number, name in manager.inherited.items()}
        dead = []
        for job in self._awaited:
            memfd = kept.get(STORED_SEGMENT + job.id)
            pidfd = kept.get(STORED_PROCESS + job.id)
            if memfd is None or pidfd is None:
                continue
            try:
                segments.check(memfd, job.meta.identity.shift)
                live = self._live_jobs.begin(job, memfd, pidfd, kept=True)
            except (HostcallError, OSError) as error:
                log.error("cannot take a job back", job=job.id, reason=str(error))
                continue
            log.info("job taken back from the service manager", job=job.id)
            del kept[STORED_SEGMENT + job.id], kept[STORED_PROCESS + job.id]
            if is_ready(pidfd, select.POLLIN):
                dead.append(live)
        for number, name in list(manager.inherited.items()):
            if name.startswith((STORED_SEGMENT, STORED_PROCESS)):
                del manager.inherited[number]
                os.close(number)
                if kept.pop(name, None):
                    manager.remove_descriptor(name)
        # A spool file says how its job ended, which a dead process alone does not.
        spooled = set(os.listdir(self._spool))
        for live in dead:
            if live.job.meta.uuid in spooled:
                await self._end_as_spooled(live)
            else:
                self._live_jobs.end(live, detached=False)
        await self.check()
        await self._live_jobs.finish_endings()

    async def check(self) -> None:
        """Takes in new spool files, and gives up the jobs that will not come back."""
        # Judged first: a process that is gone has written its spool file by now.
        late = time.monotonic() - self._started > _REATTACH_SECONDS
        gone = [job for job in self._awaited if late or not _may_be_alive(job.meta.pid)]
        for name in await asyncio.to_thread(self._spooled):
            await self._take(self._spool / name)
        for job in gone:
            self._awaited.remove(job)
            if job.running and not self._live_jobs.get(job):
                await self._give_up(job)

    async def _give_up(self, job: StoredJob) -> None:
        await self._workers.run(("end", job.meta.uid), lifecycle.end_unseen, job)
        if not job.running:
            self._store.set_ended(job)
            log.warning("job lost while no daemon ran", job=job.id)
            self._polling.recheck()

    def _spooled(self) -> list[str]:
        """Deletes the files that are no job's, and returns the others."""
        found = []
        names = set(os.listdir(self._spool))
        for name in names - self._unreadable:
            path = self._spool / name
            if self._store.with_uuid(name):
                found.append(name)
                continue
            with contextlib.suppress(OSError):
                unique = path.stem if path.suffix in (spool.DRAFT, *spool.SUFFIXES) else name
                fresh = abs(time.time() - path.lstat().st_mtime) < _DRAFT_SECONDS
                is_whole = path.suffix != spool.DRAFT and unique in names
                if not ((fresh or is_whole) and self._store.with_uuid(unique)):
                    path.unlink()
        return found

    async def _take(self, path: Path) -> None:
        job = self._store.with_uuid(path.name)
        try:
            if job and job.meta.state != "exited":
                await self._replay(job, path)
            for suffix in (*spool.SUFFIXES, ""):
                path.with_suffix(suffix).unlink(missing_ok=True)
        except (HostcallError, OSError) as error:
            self._unreadable.add(path.name)
            log.error("cannot read a spool file", path=str(path), reason=str(error))

    async def _replay(self, job: StoredJob, path: Path) -> None:
        meta = job.meta
        memfd = await asyncio.to_thread(segments.from_spool, path, meta.uid, meta.identity.shift)
        try:
            # It may have come back another way in the meantime.
            if not (live := self._live_jobs.get(job)):
                if job.meta.state == "exited" or not self._store.has(job):
                    return
                live = self._live_jobs.begin(job, memfd, None)
                log.info("job taken from its spool file", job=job.id)
        finally:
            os.close(memfd)
        await self._end_as_spooled(live)

    async def _end_as_spooled(self, live: LiveJob) -> None:
        path = self._spool / live.job.meta.uuid
        for kind, suffix in spool.SHARED.items():
            with contextlib.suppress(HostcallError, OSError):  # not every job has them
                given = (path.with_suffix(suffix), live.job.meta.uid, SHARED_FILES[kind].most_bytes)
                with open(
                    await asyncio.to_thread(segments.shared_from_spool, *given), "rb"
                ) as copy:
                    if not live.ending:
                        SHARED_FILES[kind].watch(live.job, copy.fileno())
        has_died = os.path.lexists(path.with_suffix(spool.DIED))
        await asyncio.shield(self._live_jobs.end(live, detached=not has_died))


def _may_be_alive(pid: int) -> bool:
    """False only if the process is gone. Pid 0 is in a namespace that we cannot see into."""
    try:
        if pid:
            os.kill(pid, 0)
    except PermissionError:
        pass
    except ProcessLookupError:
        return False
    return True
