"""The store: a format version, and a directory for each job. docs/store.md describes it."""

from __future__ import annotations

import shutil
import time
import uuid
from collections import OrderedDict
from pathlib import Path

import msgspec
import structlog

from hostcall.errors import HostcallError
from hostcall.wire import control
from hostcall.wire.attach import Identity
from hostcall_service import _native, record, users
from hostcall_service.stored_job import StoredJob

_ID_LENGTH = 8
_OPEN_ENDED_JOBS = 64  # whose sites and books stay in memory

log = structlog.get_logger()


class _Version(msgspec.Struct):
    format: int


class Store:
    """Used from the event loop alone."""

    def __init__(self, directory: Path, shared: bool) -> None:
        self.directory = directory
        self._shared = shared
        self._jobs_directory = directory / "jobs"
        self._jobs: dict[str, StoredJob] = {}
        self._recent: OrderedDict[str, StoredJob] = OrderedDict()
        self._check_version(directory / "store.json")
        self._jobs_directory.mkdir(mode=0o700, exist_ok=True)

    def load(self) -> None:
        for path in self._jobs_directory.iterdir():
            try:
                self._jobs[path.name] = StoredJob(path, record.read(path))
            except (OSError, msgspec.DecodeError) as error:
                log.warning("job left out", path=str(path), reason=str(error))
        shutil.rmtree(self.directory / "removed", ignore_errors=True)

    def jobs(self) -> list[StoredJob]:
        """Newest first."""
        return sorted(self._jobs.values(), key=lambda job: -job.record.started)

    def create(self, identity: Identity, pid: int, uid: int) -> StoredJob:
        while (path := self._jobs_directory / (unique := uuid.uuid4().hex)[:_ID_LENGTH]).exists():
            pass
        path.mkdir(mode=0o700)
        made = record.Record(unique, identity, pid, uid, users.name_of(uid), time.time())
        record.write(path, made)
        self._jobs[path.name] = StoredJob(path, made)
        return self._jobs[path.name]

    def resume(self, unique: str, uid: int) -> StoredJob:
        job = self._jobs.get(unique[:_ID_LENGTH])
        if not job or (job.record.uuid, job.record.uid) != (unique, uid):
            raise HostcallError("the store does not have this job")
        if job.segment or job.record.state == "exited":
            raise HostcallError(f"job {job.id} is not waiting for its segment")
        return job

    def get(self, job_id: str, uid: int) -> StoredJob:
        job = self._jobs.get(job_id)
        if not job or not (job.record.uid == uid or users.is_admin(uid)):
            raise _unknown(job_id)
        self._recent[job_id] = job
        self._recent.move_to_end(job_id)
        if len(self._recent) > _OPEN_ENDED_JOBS:
            self._recent.popitem(last=False)[1].release()
        return job

    def find(self, request: control.Find, uid: int) -> list[StoredJob]:
        if request.all_users and not users.is_admin(uid):
            raise HostcallError(f"--all is for root and the group {users.ADMIN_GROUP}")
        # A private home is all its owner's, even a copy that has another machine's uids.
        everything = request.all_users or not self._shared
        jobs = [job for job in self.jobs() if everything or job.record.uid == uid]
        if request.job in self._jobs:
            chosen = self.get(request.job, uid)
            jobs = [job for job in jobs if job.run == chosen.run] if request.whole_run else [chosen]
        elif request.job is not None or request.newest:
            jobs = [job for job in jobs if request.job in (None, job.record.identity.name)]
            if not jobs:
                raise _unknown(request.job)
            jobs = [job for job in jobs if job.run == jobs[0].run]
        return [
            job
            for job in jobs
            if request.rank in (None, job.rank)
            and request.device in (None, job.record.identity.device)
        ]

    def kin(self, job: StoredJob) -> list[StoredJob]:
        """The attachments that the job's process has made on its device, with the job itself."""

        def device(of: StoredJob) -> object:
            identity = of.record.identity
            return of.record.uid, identity.process, identity.backend, identity.device

        return [other for other in self._jobs.values() if device(other) == device(job)]

    def remove(self, job: StoredJob) -> Path:
        """Takes the job out at once, and returns where its files lie for the caller to delete."""
        if job.record.state == "running":
            raise HostcallError(f"job {job.id} is running: end it first")
        removed = self.directory / "removed" / job.record.uuid
        removed.parent.mkdir(exist_ok=True)
        job.directory.rename(removed)
        del self._jobs[job.id]
        self._recent.pop(job.id, None)
        return removed

    @staticmethod
    def _check_version(path: Path) -> None:
        if not path.exists():
            record.replace_file(path, msgspec.json.encode(_Version(_native.STORE_FORMAT)))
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


def _unknown(job: str | None) -> HostcallError:
    if job is None:
        return HostcallError("there are no jobs yet: try `hostcall demo`")
    return HostcallError(f"there is no job {job!r}: `hostcall ps` lists them")
