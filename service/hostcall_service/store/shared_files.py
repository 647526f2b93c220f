"""Memory that a job's interposer or companion writes: read from its descriptor while the job runs,
and from a compressed copy afterwards."""

import os
import time
from collections.abc import Callable
from dataclasses import dataclass

import zstandard

from hostcall.errors import HostcallError
from hostcall.wire.jobs import stall_file
from hostcall.wire.layouts import allocation_table, launch_log
from hostcall_service.store import files
from hostcall_service.store.stored_job import StoredJob


@dataclass(frozen=True)
class SharedFile:
    """One kind of such memory. `copy` reads a descriptor. It is told whether the job has closed
    with its device idle, and whether the copy is early: stored while the job goes on."""

    name: str
    most_bytes: int
    copy: Callable[[int, bool, bool], bytes]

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
        if (stored := files.read_if_present(job.directory / self.name)) is None:
            return None
        try:
            return unpacked(stored, self.most_bytes)
        except zstandard.ZstdError as error:
            raise HostcallError(f"the job's {self.name} is damaged: {error}") from None

    def packed(self, job: StoredJob, is_early: bool = False) -> bytes | None:
        """The content of its file, as that would be now."""
        if (copied := self._live_copy(job, is_early)) is not None:
            return zstandard.ZstdCompressor(1, write_checksum=True).compress(copied)
        return files.read_if_present(job.directory / self.name)

    def save(self, job: StoredJob, is_early: bool = False) -> None:
        if self.name in job.shared and (content := self.packed(job, is_early)):
            files.replace(job.directory / self.name, content, ending=b"")

    def _live_copy(self, job: StoredJob, is_early: bool = False) -> bytes | None:
        with job.lock:
            if self.name not in job.shared:
                return None
            is_idle = bool(job.segment and job.segment.closed())
            return self.copy(job.shared[self.name], is_idle, is_early)


def unpacked(frame: bytes, most_bytes: int) -> bytes:
    reader = zstandard.ZstdDecompressor().stream_reader(frame)
    pieces = (reader.read(1 << 20) for _ in range(2 + (most_bytes >> 20)))
    return b"".join(iter(pieces.__next__, b""))


def _copy_launches(descriptor: int, is_idle: bool, is_early: bool) -> bytes:
    saved_at = time.time_ns() * is_early
    return launch_log.copy(descriptor, launch_log.ENDED_IDLE * is_idle, saved_at)


def _copy_allocations(descriptor: int, is_idle: bool, is_early: bool) -> bytes:
    return allocation_table.copy(descriptor, allocation_table.INCOMPLETE * is_early)


LAUNCHES = SharedFile("launches.zst", launch_log.BYTES, _copy_launches)
ALLOCATIONS = SharedFile("memory.zst", allocation_table.BYTES, _copy_allocations)
STALLS = SharedFile("stalls.zst", stall_file.BYTES, lambda file, _, __: stall_file.copy(file))
ALL = LAUNCHES, ALLOCATIONS, STALLS
