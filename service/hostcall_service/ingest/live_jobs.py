"""The jobs whose segments are being drained, from their admission to their end."""

import asyncio
import contextlib
import os
import select
import shutil
from collections.abc import Callable
from dataclasses import dataclass

import structlog

from hostcall._native import segment_bytes
from hostcall.errors import HostcallError
from hostcall.wire.jobs import attach
from hostcall.wording.text import size
from hostcall_service import _native
from hostcall_service.ingest import lifecycle, segments
from hostcall_service.ingest.exiting import Exiting
from hostcall_service.ingest.polling import Polling, is_ready
from hostcall_service.retention.quotas import Retention
from hostcall_service.store.catalog import Store
from hostcall_service.store.shared_files import ALLOCATIONS, LAUNCHES, STALLS
from hostcall_service.store.stored_job import StoredJob
from hostcall_service.system.config import Config
from hostcall_service.system.systemd import ServiceManager
from hostcall_service.system.workers import Workers

# Under these names and the job's id, the service manager keeps descriptors across a restart.
STORED_SEGMENT = "segment-"
STORED_PROCESS = "process-"
SHARED_FILES = {"launches": LAUNCHES, "allocations": ALLOCATIONS, "stalls": STALLS}
_LAST_NOTES_SECONDS = 1.5  # for a companion whose program has died

log = structlog.get_logger()


@dataclass
class LiveJob:
    """A job whose segment is being drained."""

    job: StoredJob
    segment: _native.Segment
    memfd: int
    pidfd: int | None  # the job's life is its process's: forked children may keep a socket open
    ending: asyncio.Task[None] | None = None
    on_ended: Callable[[], None] = lambda: None  # says goodbye to its process
    awaits_welcome: bool = False  # it is new, and its process has not been sent the segment
    awaits_companion: bool = False  # which has notes to write if the process dies
    has_died: bool = False


class LiveJobs:
    """Starts and ends the draining of jobs, within each user's limits."""

    def __init__(
        self,
        store: Store,
        config: Config,
        polling: Polling,
        retention: Retention,
        manager: ServiceManager,
        workers: Workers,
    ) -> None:
        self._store = store
        self._config = config
        self._polling = polling
        self._retention = retention
        self._manager = manager
        self._workers = workers
        self._limits = _native.JobLimits(config.frame_bytes, config.string_bytes, config.job_sites)
        self._loop = asyncio.get_running_loop()
        self._by_id: dict[str, LiveJob] = {}
        self._exiting = Exiting(workers)

    def get(self, job: StoredJob) -> LiveJob | None:
        return self._by_id.get(job.id)

    def admit(
        self, hello: attach.Hello, pid: int, uid: int, pidfd: int, offered: int | None = None
    ) -> LiveJob:
        """Starts a new job. If the daemon died before it could welcome this one, it has the same id
        as then."""
        job = self._store.running_with_token(hello.token, uid)
        if job and (live := self.get(job)):
            return live
        shift = (job.meta.identity if job else hello.identity).shift
        self._check_room(uid, shift)
        memfd = segments.create(shift, offered)
        try:
            if job:
                live = self.begin(job, memfd, pidfd)
            else:
                live = self._begin_new(self._store.create(hello, pid, uid), memfd, pidfd)
            log.info("job attached", job=live.job.id, name=hello.identity.name, pid=pid, uid=uid)
            return live
        finally:
            os.close(memfd)

    def withdraw(self, live: LiveJob) -> None:
        """Undoes the admission of a new job that could not be welcomed."""
        if live.awaits_welcome:
            self._unwatch(live)
            self._polling.poller.remove(live.segment)
            self._release(live)
            self._discard(live.job)

    def readmit(self, unique: str, uid: int, pidfd: int, memfd: int) -> LiveJob | None:
        """Goes on with a job that an earlier daemon had. Returns None if it has ended already."""
        job = self._store.with_uuid(unique)
        if not job or job.meta.uid != uid:
            raise HostcallError(
                f"the store does not have this job: it or the home {self._store.directory} "
                "has been deleted"
            )
        if (live := self.get(job)) or job.meta.state == "exited":
            return live
        segments.check(memfd, job.meta.identity.shift)
        if not job.running:  # it was given up, and others may have its room
            self._check_room(uid, job.meta.identity.shift)
        log.info("job reattached", job=job.id)
        return self.begin(job, memfd, pidfd)

    def begin(self, job: StoredJob, memfd: int, pidfd: int | None, kept: bool = False) -> LiveJob:
        """Starts to drain, with copies of the descriptors. `kept` says that the service manager has
        them already."""
        quota = self._retention.quota(job.meta.uid)
        with contextlib.ExitStack() as undo:  # all that can fail comes before the job's state
            memfd = os.dup(memfd)
            undo.callback(os.close, memfd)
            if pidfd is not None:
                pidfd = os.dup(pidfd)
                undo.callback(os.close, pidfd)
            segment = lifecycle.begin(job, memfd, self._limits, quota)
            undo.pop_all()
        self._store.set_running(job)
        live = self._by_id[job.id] = LiveJob(job, segment, memfd, pidfd)
        self._polling.poller.add(segment)
        if pidfd is not None:
            self._loop.add_reader(pidfd, self._after_death, live)
            if not kept:
                self._manager.store_descriptor(STORED_SEGMENT + job.id, memfd)
                self._manager.store_descriptor(STORED_PROCESS + job.id, pidfd)
        return live

    def watch(
        self, live: LiveJob, kind: str, descriptor: int, stop: Callable[[bool], None] | None
    ) -> None:
        """Takes a copy of the descriptor of memory that the job's interposer writes."""
        if not live.ending:
            SHARED_FILES[kind].watch(live.job, descriptor)
            live.job.stop = stop or live.job.stop
            live.awaits_companion = True

    def stop_awaiting(self, live: LiveJob) -> None:
        """For a job whose companion has no more to say."""
        live.awaits_companion = False
        if live.has_died:
            self.end(live, detached=False)

    def end(self, live: LiveJob, detached: bool) -> asyncio.Task[None]:
        """Starts to store the rest of the job, once, and returns the task that does it."""
        if live.ending is None:
            exiting = None
            if live.pidfd is not None and detached and ALLOCATIONS.name in live.job.shared:
                self._loop.remove_reader(live.pidfd)
                exiting, live.pidfd = live.pidfd, None
            self._unwatch(live)
            live.ending = self._loop.create_task(self._finish(live, detached, exiting))
        return live.ending

    async def finish_endings(self) -> None:
        while endings := [live.ending for live in self._by_id.values() if live.ending]:
            await asyncio.wait(endings)

    async def close(self) -> None:
        """Stores what the rings hold. Jobs that go on bring their segments to the next daemon."""
        for live in self._by_id.values():
            live.has_died |= live.pidfd is not None and is_ready(live.pidfd, select.POLLIN)
            self.stop_awaiting(live)
            self._unwatch(live)
        await self.finish_endings()
        await self._exiting.close()
        await asyncio.gather(
            *(asyncio.to_thread(lifecycle.save_early, live.job) for live in self._by_id.values())
        )

    def _after_death(self, live: LiveJob) -> None:
        self._unwatch(live)
        live.has_died = True
        if live.awaits_companion:
            self._loop.call_later(_LAST_NOTES_SECONDS, self.end, live, False)
        else:
            self.end(live, detached=False)

    def _begin_new(self, job: StoredJob, memfd: int, pidfd: int) -> LiveJob:
        try:
            live = self.begin(job, memfd, pidfd)
        except Exception:
            self._discard(job)
            raise
        live.awaits_welcome = True
        return live

    def _discard(self, job: StoredJob) -> None:
        """Takes a job that never began out of the store. It needs no descriptor and no space."""
        job.segment = None
        job.meta_file.change(state="lost")
        self._store.set_ended(job)
        shutil.rmtree(self._store.remove(job), ignore_errors=True)

    def _release(self, live: LiveJob, exiting: int | None = None) -> None:
        """`exiting` is the pidfd of a process that has detached."""
        del self._by_id[live.job.id]
        os.close(live.memfd)
        live.job.stop = None
        LAUNCHES.forget(live.job)
        STALLS.forget(live.job)
        self._exiting.take(live.job, exiting)
        for name in (STORED_SEGMENT, STORED_PROCESS):
            self._manager.remove_descriptor(name + live.job.id)

    def _check_room(self, uid: int, shift: int) -> None:
        held = [live.job.meta for live in self._by_id.values() if live.job.meta.uid == uid]
        if len(held) >= self._config.user_segments:
            raise HostcallError(
                f"you have {len(held):,} jobs attached, which is the most that the daemon's "
                "user_segments allows: end one"
            )
        shifts = (shift, *(meta.identity.shift for meta in held))
        if (total := sum(map(segment_bytes, shifts))) > self._config.user_segment_bytes:
            raise HostcallError(
                f"your jobs' shared memory would take {size(total)}, and the daemon's "
                f"user_segment_bytes is {size(self._config.user_segment_bytes)}: "
                "end a job, or lower ring_bytes"
            )

    def _unwatch(self, live: LiveJob) -> None:
        if live.pidfd is not None:
            self._loop.remove_reader(live.pidfd)
            os.close(live.pidfd)
            live.pidfd = None

    async def _finish(self, live: LiveJob, detached: bool, exiting: int | None) -> None:
        job = live.job
        self._polling.poller.remove(live.segment)
        try:
            interposer_job = self._store.interposer_job_of(job)
            await self._workers.run(
                ("end", job.meta.uid), lifecycle.end, job, detached, interposer_job
            )
            problems = job.meta.summary.problems
            log.info("job ended", job=job.id, state=job.meta.state, problems=problems)
        except Exception:
            log.exception("cannot end a job", job=job.id)
        finally:
            self._release(live, exiting)
            self._store.set_ended(job)
            self._retention.request_round()
            live.on_ended()
            self._polling.recheck()
