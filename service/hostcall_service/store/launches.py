"""A job's newest launches: from its launch log while it runs, and from a copy afterwards."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import zstandard

from hostcall.errors import HostcallError
from hostcall.kernel_names import without_parameters
from hostcall.stacks import Frame
from hostcall.text import decode
from hostcall.wire import launch_log
from hostcall_service.store import files
from hostcall_service.store.stored_job import StoredJob

FILE_NAME = "launches.zst"
_MOST_UNDER_WAY = 256  # launches that other threads make during one wait. It bounds the work here.


@dataclass
class Launch:
    """A launch's record, and what became of it."""

    record: launch_log.Record
    kernel: str | None
    done_by: int | None  # the time of the wait that saw it done, in Unix nanoseconds


class Launches:
    """Those that a job has at one moment, oldest first."""

    def __init__(self, copied: bytes, native: Mapping[tuple[bytes, int], Sequence[Frame]]) -> None:
        self._log = launch_log.Log(copied)
        self._native = native
        self._stacks: dict[int, list[Frame]] = {}
        self.all: list[Launch] = []
        names: dict[int, str | None] = {}
        unseen: dict[int, list[Launch]] = {}  # by stream
        for record in self._log.records():
            if record.kind == launch_log.WAITED:
                everywhere = record.stream == launch_log.ALL_STREAMS
                for stream in [*unseen] if everywhere else [record.stream]:
                    for launch in unseen.pop(stream, ()):
                        if launch.record.number <= record.number:
                            launch.done_by = record.time
                        elif len(unseen.get(stream, ())) < _MOST_UNDER_WAY:
                            unseen.setdefault(stream, []).append(launch)
                continue
            if record.kernel not in names:
                names[record.kernel] = (
                    without_parameters(decode(self._log.name(record.kernel))) or None
                )
            self.all.append(Launch(record, names[record.kernel], None))
            unseen.setdefault(record.stream, []).append(self.all[-1])

    def stack(self, launch: Launch) -> list[Frame]:
        position = launch.record.stack
        if position not in self._stacks:
            frames = self._stacks[position] = []
            for file, function, line, native in self._log.stack(position):
                if native and (found := self._native.get((file, line))):
                    frames += found
                else:
                    frames.append(Frame(decode(file), None if native else line, decode(function)))
        return self._stacks[position]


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


def packed(job: StoredJob) -> bytes | None:
    """The content of its file, as that would be now."""
    if (copied := _live_copy(job)) is not None:
        return zstandard.ZstdCompressor(1, write_checksum=True).compress(copied)
    with contextlib.suppress(FileNotFoundError):
        return (job.directory / FILE_NAME).read_bytes()
    return None


def watch(job: StoredJob, descriptor: int) -> None:
    """Takes a copy of the descriptor of a running job's log."""
    if not os.readlink(f"/proc/self/fd/{descriptor}").startswith("/memfd:"):  # others can block
        raise HostcallError("that is not a launch log")
    with job.lock:
        forget(job)
        job.launch_log = os.dup(descriptor)


def save(job: StoredJob) -> None:
    if job.launch_log is not None and (content := packed(job)):
        files.replace(job.directory / FILE_NAME, content, ending=b"")


def forget(job: StoredJob) -> None:
    with job.lock:
        if job.launch_log is not None:
            os.close(job.launch_log)
            job.launch_log = None


def _live_copy(job: StoredJob) -> bytes | None:
    with job.lock:
        return None if job.launch_log is None else launch_log.copy(job.launch_log)
