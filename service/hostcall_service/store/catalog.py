"""The store: a format version, and a directory for each job. docs/reference/store.md describes
it."""

import collections
import gc
import math
import shutil
import time
import uuid
from collections.abc import Hashable
from pathlib import Path

import msgspec
import structlog

from hostcall.errors import HostcallError
from hostcall.wire.homes.home import Home
from hostcall.wire.jobs import attach
from hostcall.wire.queries import control
from hostcall_service import _native
from hostcall_service.store import files, metadata
from hostcall_service.store.shared_files import LAUNCHES
from hostcall_service.store.siblings import Siblings
from hostcall_service.store.stored_job import SharedState, StoredJob
from hostcall_service.system import users
from hostcall_service.system.config import Config

_ID_LENGTH = 8
# For ended jobs, whose sites and ledgers stay in memory.
_OPEN_JOBS = 64
_OPEN_SECONDS = 30.0
_ACTIVE_SECONDS = 300.0  # after a job's end, so that a scraper sees its last figures

_Jobs = dict[str, StoredJob]  # by id, oldest first

log = structlog.get_logger()


class _Version(msgspec.Struct):
    """The content of store.json."""

    format: int


class Store:
    """Finds, adds and removes jobs. Used from the event loop alone, but for `has` and
    `with_uuid`."""

    def __init__(self, home: Home, config: Config) -> None:
        self.directory = home.store
        self.jobs_directory = home.store / "jobs"
        self.problems: list[str] = []
        self.changes = 0  # of any job's state
        self._multi_user = home.system
        self._shared = SharedState(config.job_live_blocks)
        self._jobs: _Jobs = {}
        self._running: _Jobs = {}
        self._just_ended: _Jobs = {}
        self._by_user = collections.defaultdict[int, _Jobs](dict)
        self._by_process = collections.defaultdict[Hashable, _Jobs](dict)  # of jobs under `run`
        self._siblings: dict[Hashable, Siblings] = {}
        self._siblings_in_use: dict[Siblings, float] = {}
        self._check_version(self.directory / "store.json")
        self.jobs_directory.mkdir(exist_ok=True)

    def load(self) -> None:
        found = []
        gc.disable()  # it would go through all the jobs so far, again and again
        for path in self.jobs_directory.iterdir():
            try:
                found.append(StoredJob(path, metadata.read(path), self._shared))
            except (OSError, ValueError) as error:
                if path.is_dir() and metadata.never_written(path):
                    shutil.rmtree(path)
                else:
                    self.problems.append(
                        f"job {path.name} is left out: {metadata.FILE_NAME}: {error}"
                    )
                    log.warning("job left out", path=str(path), reason=str(error))
        for job in sorted(found, key=lambda job: job.meta.started):
            self._add(job)
        gc.freeze()
        gc.enable()
        shutil.rmtree(self.directory / "removed", ignore_errors=True)

    def jobs(self) -> list[StoredJob]:
        """Newest first."""
        return list(reversed(self._jobs.values()))

    def by_user(self) -> dict[int, list[StoredJob]]:
        return {uid: list(jobs.values()) for uid, jobs in self._by_user.items()}

    def running(self) -> list[StoredJob]:
        return list(self._running.values())

    def active(self) -> list[StoredJob]:
        """Those that run, and those that have just ended."""
        recent = time.time() - _ACTIVE_SECONDS
        for job in list(self._just_ended.values()):
            if (job.meta.ended or 0) < recent:
                del self._just_ended[job.id]
        return [*self._running.values(), *self._just_ended.values()]

    def unsaved(self) -> list[metadata.MetadataFile]:
        return list(self._shared.unsaved)

    def idle_jobs(self) -> list[StoredJob]:
        """The ended jobs whose memory should be freed."""
        used = self._shared.opened.copy()
        ended = [job for job in used if job.id not in self._running]
        ended.sort(key=lambda job: -used[job])
        old = time.monotonic() - _OPEN_SECONDS
        return [job for at, job in enumerate(ended) if used[job] < old or at >= _OPEN_JOBS]

    def idle_siblings(self) -> list[Siblings]:
        old = time.monotonic() - _OPEN_SECONDS
        return [siblings for siblings, used in self._siblings_in_use.copy().items() if used < old]

    def set_running(self, job: StoredJob) -> None:
        self.changes += 1
        if job.id not in self._running:  # it was given up too soon, and may have more blocks now
            self.siblings(job).release()
        self._running[job.id] = job
        self._just_ended.pop(job.id, None)
        self.siblings(job).changed(job)

    def set_ended(self, job: StoredJob) -> None:
        self.changes += 1
        if self._running.pop(job.id, None):
            self._just_ended[job.id] = job
            self.siblings(job).changed(job)

    def create(self, hello: attach.Hello, pid: int, uid: int) -> StoredJob:
        while True:
            unique = uuid.uuid4().hex
            path = self.jobs_directory / unique[:_ID_LENGTH]
            if not path.exists():
                break
        name = users.name_of(uid)
        made = metadata.Metadata(unique, hello.token, hello.identity, pid, uid, name, time.time())
        try:
            path.mkdir()
            metadata.write(path, made, first=True)
        except OSError as error:
            shutil.rmtree(path, ignore_errors=True)
            raise HostcallError(f"cannot add a job to {self.directory}: {error.strerror}") from None
        return self._add(StoredJob(path, made, self._shared))

    def has(self, job: StoredJob) -> bool:
        """False once the job has been removed."""
        return self._jobs.get(job.id) is job

    def with_uuid(self, unique: str) -> StoredJob | None:
        job = self._jobs.get(unique[:_ID_LENGTH])
        return job if job and job.meta.uuid == unique else None

    def running_with_token(self, token: str, uid: int) -> StoredJob | None:
        running = self._running.values()
        return next((j for j in running if (j.meta.token, j.meta.uid) == (token, uid)), None)

    def get(self, job_id: str, uid: int) -> StoredJob:
        if not (job := self._visible(job_id, uid)):
            raise HostcallError(control.no_such_job(job_id))
        return job

    def find(self, request: control.Find, uid: int) -> list[StoredJob]:
        """The jobs that the request selects and the user may see, newest first."""
        if request.all_users and not users.is_admin(uid):
            raise HostcallError(f"--all is for root and the group {users.ADMIN_GROUP}")
        # A private home is all its owner's, even a copy that has another machine's uids.
        everything = request.all_users or (not self._multi_user and users.is_admin(uid))
        pool = self._jobs if everything else self._by_user.get(uid, {})
        if chosen := self._visible(request.job, uid):
            pool = self._by_user[chosen.meta.uid] if request.whole_run else {chosen.id: chosen}
        elif request.job is not None or request.newest:
            named = (j for j in reversed(pool.values()) if request.job in (None, j.run[2]))
            if not (chosen := next(named, None)):
                if request.missing_ok:
                    return []
                raise HostcallError(control.no_such_job(request.job))
        run = chosen and chosen.run
        return [
            job
            for job in reversed(pool.values())
            if (run is None or job.run == run)
            and (request.rank is None or request.rank == job.rank)
            and request.under in (None, *job.meta.identity.under)
            and request.device in (None, job.meta.identity.device)
        ]

    def siblings(self, job: StoredJob) -> Siblings:
        """The jobs that share this one's heap. It is among them, unless it has been removed."""
        return self._siblings.get(_heap_of(job)) or Siblings(self._siblings_in_use)

    def interposer_job_of(self, job: StoredJob) -> StoredJob:
        """The job that has this one's launches. For a job of the program's own under `hostcall
        run`, that is the interposer's job in the same context."""
        meta = job.meta
        if not meta.identity.under or meta.identity.backend != "cuda" or LAUNCHES.is_kept_by(job):
            return job
        for other in self.of_process_and_device(job):
            its = other.meta
            if (
                its.started <= (meta.ended or math.inf)
                and meta.started <= (its.ended or math.inf)
                and LAUNCHES.is_kept_by(other)
            ):
                return other
        return job

    def of_process(self, job: StoredJob) -> list[StoredJob]:
        """Under one `hostcall run`, the interposer's jobs and the program's own. Newest first."""
        return [*reversed(self._by_process.get(_process_of(job), {}).values())]

    def of_process_and_device(self, job: StoredJob) -> list[StoredJob]:
        """Those of them on the same device."""
        device = job.meta.identity.device
        return [other for other in self.of_process(job) if other.meta.identity.device == device]

    def remove(self, job: StoredJob) -> Path:
        """Takes the job out at once, and returns where its files lie for the caller to delete."""
        if job.running or job.segment:
            raise HostcallError(f"job {job.id} is running: end it first")
        removed = self.directory / "removed" / job.meta.uuid
        try:
            removed.parent.mkdir(exist_ok=True)
            job.directory.rename(removed)
        except OSError:  # on a full disk, where deleting must still work
            removed = job.directory
        for jobs in (self._jobs, self._running, self._just_ended, self._by_user[job.meta.uid]):
            jobs.pop(job.id, None)
        self._by_process[_process_of(job)].pop(job.id, None)
        if not self._by_process[_process_of(job)]:
            del self._by_process[_process_of(job)]
        self._shared.opened.pop(job, None)
        siblings = self.siblings(job)
        siblings.remove(job)
        if not siblings.jobs:
            del self._siblings[_heap_of(job)]
        return removed

    def _add(self, job: StoredJob) -> StoredJob:
        self._jobs[job.id] = self._by_user[job.meta.uid][job.id] = job
        if job.meta.identity.under:
            self._by_process[_process_of(job)][job.id] = job
        if job.running:
            self._running[job.id] = job
        self._siblings.setdefault(_heap_of(job), self.siblings(job)).add(job)
        return job

    def _visible(self, job_id: str | None, uid: int) -> StoredJob | None:
        job = self._jobs.get(job_id or "")
        return job if job and (job.meta.uid == uid or users.is_admin(uid)) else None

    @staticmethod
    def _check_version(path: Path) -> None:
        if not path.exists():
            files.replace(path, msgspec.json.encode(_Version(_native.STORE_FORMAT)))
        try:
            found = msgspec.json.decode(path.read_bytes(), type=_Version).format
        except msgspec.DecodeError as error:
            raise HostcallError(
                f"{path} is damaged ({error}): restore it, or use another home"
            ) from None
        if found != _native.STORE_FORMAT:
            raise HostcallError(
                f"the store in {path.parent} has format {found}, and this hostcall reads "
                f"{_native.STORE_FORMAT}: upgrade hostcall, or use another home"
            )


def _process_of(job: StoredJob) -> Hashable:
    return job.meta.uid, job.meta.pid, *job.meta.identity.under


def _heap_of(job: StoredJob) -> Hashable:
    identity = job.meta.identity
    return job.meta.uid, identity.process, identity.backend, identity.device
