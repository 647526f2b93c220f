"""Memory that a job's stand-in writes: read from its descriptor while the job runs, and from a
compressed copy afterwards."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable
from dataclasses import dataclass

import zstandard

from hostcall.errors import HostcallError
from hostcall.wire import books, launch_log
from hostcall_service.store import files
from hostcall_service.store.stored_job import StoredJob


@dataclass(frozen=True)
class SharedFile:
    """One kind of such memory. `copy` reads a descriptor, and is told whether the job has closed
    with its device idle."""

    name: str
    most_bytes: int
    copy: Callable[[int, bool], bytes]

    def watch(self, job: StoredJob, descriptor: int) -> None:
        """Takes a copy of a running job's descriptor."""
        if not os.readlink(f"/proc/self/fd/{descriptor}").startswith("/memfd:"):  # others can block
            raise HostcallError("that is not shared memory")
        with job.lock:
            self.forget(job)
            job.shared[self.name] = os.dup(descriptor)

    def forget(self, job: StoredJob) -> None:
        with job.lock:
            if self.name in job.shared:
                os.close(job.shared.pop(self.name))

    def is_kept_by(self, job: StoredJob) -> bool:
        return self.name in job.shared or (job.directory / self.name).exists()

    def read(self, job: StoredJob) -> bytes | None:
        """None if the job has none."""
        if (copied := self._live_copy(job)) is not None:
            return copied
        if (stored := self._stored(job)) is None:
            return None
        try:
            reader = zstandard.ZstdDecompressor().stream_reader(stored)
            pieces = (reader.read(1 << 20) for _ in range(2 + (self.most_bytes >> 20)))
            return b"".join(iter(pieces.__next__, b""))
        except zstandard.ZstdError as error:
            raise HostcallError(f"the job's {self.name} is damaged: {error}") from None

    def packed(self, job: StoredJob) -> bytes | None:
        """The content of its file, as that would be now."""
        if (copied := self._live_copy(job)) is not None:
            return zstandard.ZstdCompressor(1, write_checksum=True).compress(copied)
        return self._stored(job)

    def save(self, job: StoredJob) -> None:
        if self.name in job.shared and (content := self.packed(job)):
            files.replace(job.directory / self.name, content, ending=b"")

    def _stored(self, job: StoredJob) -> bytes | None:
        with contextlib.suppress(FileNotFoundError):
            return (job.directory / self.name).read_bytes()
        return None

    def _live_copy(self, job: StoredJob) -> bytes | None:
        with job.lock:
            if self.name not in job.shared:
                return None
            return self.copy(job.shared[self.name], bool(job.segment and job.segment.closed()))


LAUNCHES = SharedFile(
    "launches.zst",
    launch_log.BYTES,
    lambda descriptor, is_idle: launch_log.copy(descriptor, launch_log.ENDED_IDLE * is_idle),
)
BOOKS = SharedFile("memory.zst", books.BYTES, lambda descriptor, _: books.copy(descriptor))
ALL = LAUNCHES, BOOKS
