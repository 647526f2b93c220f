"""A job's newest launches: from its launch log while it runs, and from a copy afterwards."""

from __future__ import annotations

import contextlib
import itertools
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import zstandard

from hostcall.errors import HostcallError
from hostcall.kernel_names import without_parameters
from hostcall.stacks import Frame
from hostcall.text import decode
from hostcall.wire import launch_log
from hostcall.wire.launch_numbers import LaunchNumbers, Stamp
from hostcall.wire.reports import Candidate
from hostcall_service.store import files
from hostcall_service.store.stored_job import StoredJob

FILE_NAME = "launches.zst"
_MOST_LISTED = 1 << 16  # launches. A replay is one record, and can have thousands.


class Launch(NamedTuple):
    """A kernel's launch, by itself or in a replay."""

    number: int
    kernel: str | None
    shape: bytes
    record: launch_log.Record


class Launches:
    """Those that a job has at one moment."""

    def __init__(self, copied: bytes, native: Mapping[tuple[bytes, int], Sequence[Frame]]) -> None:
        self.log = launch_log.Log(copied)
        self._native = native
        self._stacks: dict[int, list[Frame]] = {}
        self._names: dict[int, str | None] = {}

    def newest_first(self) -> Iterator[Launch]:
        launches = (each for r in self.log.newest_first() for each in reversed(self.of_record(r)))
        return itertools.islice(launches, _MOST_LISTED)

    def of_record(self, record: launch_log.Record) -> list[Launch]:
        if record.kind != launch_log.REPLAYED:
            return [Launch(record.number, self.name(record.kernel), record.shape, record)]
        listed = self.log.listed(record.kernel)[: record.kernels]
        named = [(self.name(name), shape) for name, shape in listed]
        named += [(None, bytes(24))] * (min(record.kernels, _MOST_LISTED) - len(named))
        return [
            Launch(n, name, shape, record) for n, (name, shape) in enumerate(named, record.number)
        ]

    def name(self, position: int) -> str | None:
        if position not in self._names:
            self._names[position] = without_parameters(decode(self.log.name(position))) or None
        return self._names[position]

    def stack(self, record: launch_log.Record) -> list[Frame]:
        if record.stack not in self._stacks:
            frames = self._stacks[record.stack] = []
            for file, function, line, native in self.log.stack(record.stack):
                if native and (found := self._native.get((file, line))):
                    frames += found
                else:
                    frames.append(Frame(decode(file), None if native else line, decode(function)))
        return self._stacks[record.stack]

    def candidate(self, record: launch_log.Record) -> Candidate:
        kernel = self.of_record(record)[0].kernel if record.kernels == 1 else None
        return Candidate(record.number, kernel, self.stack(record), record.kernels)

    def stamps(self) -> list[Stamp]:
        return [Stamp(n, self.name(name), *rest) for n, name, *rest in self.log.stamps()]


def of_job(job: StoredJob) -> Launches | None:
    """None if its launches were not recorded."""
    copied = _live_copy(job)
    if copied is None:
        if (stored := packed(job)) is None:
            return None
        try:
            copied = zstandard.ZstdDecompressor().stream_reader(stored).read(2 * launch_log.BYTES)
        except zstandard.ZstdError as error:
            raise HostcallError(f"the job's {FILE_NAME} is damaged: {error}") from None
    return Launches(copied, job.contents_with_notes().native_frames)


def are_kept_by(job: StoredJob) -> bool:
    return job.launch_log is not None or (job.directory / FILE_NAME).exists()


def numbers(job: StoredJob, keeper: StoredJob) -> LaunchNumbers:
    """For the job's records. `keeper` has its launches, and damage to those hides no record."""
    with contextlib.suppress(HostcallError):
        if found := of_job(keeper):
            return LaunchNumbers(found.stamps())
    return LaunchNumbers(ids_are_numbers=job.meta.identity.backend == "cpu")


def packed(job: StoredJob) -> bytes | None:
    """The content of its file, as that would be now."""
    if (copied := _live_copy(job)) is not None:
        return zstandard.ZstdCompressor(1, write_checksum=True).compress(copied)
    with contextlib.suppress(FileNotFoundError):
        return (job.directory / FILE_NAME).read_bytes()
    return None


def watch(job: StoredJob, descriptor: int, stop: Callable[[bool], None] | None) -> None:
    """Takes a copy of the descriptor of a running job's log."""
    if not os.readlink(f"/proc/self/fd/{descriptor}").startswith("/memfd:"):  # others can block
        raise HostcallError("that is not a launch log")
    with job.lock:
        forget(job)
        job.launch_log = os.dup(descriptor)
        job.stop = stop


def save(job: StoredJob) -> None:
    if job.launch_log is not None and (content := packed(job)):
        files.replace(job.directory / FILE_NAME, content, ending=b"")


def forget(job: StoredJob) -> None:
    with job.lock:
        if job.launch_log is not None:
            os.close(job.launch_log)
            job.launch_log = None
        job.stop = None


def _live_copy(job: StoredJob) -> bytes | None:
    with job.lock:
        if job.launch_log is None or not job.segment:
            return None
        return launch_log.copy(job.launch_log, launch_log.ENDED_IDLE * job.segment.closed())
