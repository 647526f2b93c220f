"""The jobs whose segments are being drained, from their admission to their end."""

from __future__ import annotations

import asyncio
import contextlib
import os
import shutil
from collections.abc import Callable
from dataclasses import dataclass, field

import msgspec
import structlog

from hostcall.errors import HostcallError
from hostcall.text import size
from hostcall.wire import attach
from hostcall_service import _native
from hostcall_service.ingest import segments
from hostcall_service.ingest.polling import Polling
from hostcall_service.retention.quotas import Retention
from hostcall_service.store.catalog import Store
from hostcall_service.store.stored_job import StoredJob
from hostcall_service.system.config import Config
from hostcall_service.system.systemd import Manager
from hostcall_service.system.workers import Workers

# Under these names and the job's id, the service manager keeps descriptors across a restart.
KEPT_SEGMENT, KEPT_PROCESS = "segment-", "process-"

log = structlog.get_logger()


@dataclass
class Attached:
    """A job whose segment is being drained."""

    job: StoredJob
    segment: _native.Segment
    memfd: int
    pidfd: int | None  # the job's life is its process's: forked children may keep a socket open
    ending: asyncio.Task[None] | None = None
    farewell: Callable[[], None] = field(default=lambda: None)
    unused: bool = False  # it is new, and its process has not been sent the segment


class Attachments:
    def __init__(
        self,
        store: Store,
        config: Config,
        polling: Polling,
        retention: Retention,
        manager: Manager,
        workers: Workers,
    ) -> None:
        self._store, self._config, self._polling = store, config, polling
        self._retention, self._manager, self._workers = retention, manager, workers
        self._limits = _native.JobLimits(config.frame_bytes, config.string_bytes, config.job_sites)
        self._loop = asyncio.get_running_loop()
        self._attached: dict[str, Attached] = {}

    def get(self, job: StoredJob) -> Attached | None:
        return self._attached.get(job.id)

    def admit(self, hello: attach.Hello, pid: int, uid: int, pidfd: int) -> Attached:
        """A job that never got its welcome, since the daemon died, has its first record back."""
        job = self._store.unwelcomed(hello.token, uid)
        if job and (attached := self.get(job)):
            return attached
        shift = (job.record.identity if job else hello.identity).shift
        self._check_room(uid, shift)
        memfd = segments.create(shift)
        try:
            if job:
                attached = self.begin(job, memfd, pidfd)
            else:
                attached = self._begin_new(self._store.create(hello, pid, uid), memfd, pidfd)
            log.info(
                "job attached", job=attached.job.id, name=hello.identity.name, pid=pid, uid=uid
            )
            return attached
        finally:
            os.close(memfd)

    def withdraw(self, attached: Attached) -> None:
        """Undoes the admission of a new job that could not be welcomed."""
        if attached.unused:
            self._unwatch(attached)
            self._polling.remove(attached.segment)
            self._release(attached)
            self._discard(attached.job)

    def readmit(self, unique: str, uid: int, pidfd: int, memfd: int) -> Attached | None:
        """None if the job has been seen to its end already."""
        job = self._store.with_uuid(unique)
        if not job or job.record.uid != uid:
            raise HostcallError(
                f"the store does not have this job: it or the home {self._store.directory} "
                "has been deleted"
            )
        if (attached := self.get(job)) or job.record.state == "exited":
            return attached
        segments.check(memfd, job.record.identity.shift)
        if job.record.state != "running":  # it was given up, and others may have its room
            self._check_room(uid, job.record.identity.shift)
        log.info("job reattached", job=job.id)
        return self.begin(job, memfd, pidfd)

    def begin(self, job: StoredJob, memfd: int, pidfd: int | None, kept: bool = False) -> Attached:
        """Copies the descriptors. `kept` says that the service manager has them already."""
        allowance = self._retention.allowance(job.record.uid)
        with contextlib.ExitStack() as undo:  # all that can fail comes before the job's state
            memfd = os.dup(memfd)
            undo.callback(os.close, memfd)
            if pidfd is not None:
                pidfd = os.dup(pidfd)
                undo.callback(os.close, pidfd)
            segment = job.begin_draining(memfd, self._limits, allowance)
            undo.pop_all()
        self._store.set_running(job)
        attached = self._attached[job.id] = Attached(job, segment, memfd, pidfd)
        self._polling.add(segment)
        if pidfd is not None:
            self._loop.add_reader(pidfd, self.end, attached, False)
            if not kept:
                self._manager.keep(KEPT_SEGMENT + job.id, memfd)
                self._manager.keep(KEPT_PROCESS + job.id, pidfd)
        return attached

    def end(self, attached: Attached, detached: bool) -> asyncio.Task[None]:
        if attached.ending is None:
            self._unwatch(attached)
            attached.ending = self._loop.create_task(self._finish(attached, detached))
        return attached.ending

    async def finish_endings(self) -> None:
        while endings := [a.ending for a in self._attached.values() if a.ending]:
            await asyncio.wait(endings)

    async def close(self) -> None:
        """Stores what the rings hold. Jobs that go on bring their segments to the next daemon."""
        for attached in self._attached.values():
            self._unwatch(attached)
        await self.finish_endings()
        await asyncio.gather(
            *(asyncio.to_thread(attached.segment.catch_up) for attached in self._attached.values())
        )

    def _begin_new(self, job: StoredJob, memfd: int, pidfd: int) -> Attached:
        try:
            attached = self.begin(job, memfd, pidfd)
        except Exception:
            self._discard(job)
            raise
        attached.unused = True
        return attached

    def _discard(self, job: StoredJob) -> None:
        """Takes a job that never began out of the store. It needs no descriptor and no space."""
        job.segment = None
        job.record = msgspec.structs.replace(job.record, state="lost")
        self._store.set_ended(job)
        shutil.rmtree(self._store.remove(job), ignore_errors=True)

    def _release(self, attached: Attached) -> None:
        del self._attached[attached.job.id]
        os.close(attached.memfd)
        for name in (KEPT_SEGMENT, KEPT_PROCESS):
            self._manager.drop(name + attached.job.id)

    def _check_room(self, uid: int, shift: int) -> None:
        held = [a.job.record for a in self._attached.values() if a.job.record.uid == uid]
        if len(held) >= self._config.user_segments:
            raise HostcallError(
                f"you have {len(held):,} jobs attached, which is its user_segments: end one"
            )
        shifts = (shift, *(record.identity.shift for record in held))
        if (total := sum(map(_native.segment_bytes, shifts))) > self._config.user_segment_bytes:
            raise HostcallError(
                f"your jobs' segments would take {size(total)}, and its user_segment_bytes is "
                f"{size(self._config.user_segment_bytes)}: end a job, or lower ring_bytes"
            )

    def _unwatch(self, attached: Attached) -> None:
        if attached.pidfd is not None:
            self._loop.remove_reader(attached.pidfd)
            os.close(attached.pidfd)
            attached.pidfd = None

    async def _finish(self, attached: Attached, detached: bool) -> None:
        job = attached.job
        self._polling.remove(attached.segment)
        try:
            await self._workers.run(("end", job.record.uid), job.end, detached)
            problems = job.record.summary.problems
            log.info("job ended", job=job.id, state=job.record.state, problems=problems)
        except Exception:
            log.exception("cannot end a job", job=job.id)
        finally:
            self._release(attached)
            self._store.set_ended(job)
            self._retention.hasten()
            attached.farewell()
            self._polling.recheck()
