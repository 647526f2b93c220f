"""job.json: what the store knows of a job besides its logs."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Sequence
from pathlib import Path

import msgspec
import structlog

from hostcall import _native as layout
from hostcall.errors import HostcallError
from hostcall.facts.jobs import RunEnd, State
from hostcall.system import disk
from hostcall.wire.jobs.attach import Identity
from hostcall.wire.jobs.notes import Mark
from hostcall_service import _native
from hostcall_service.store import files
from hostcall_service.store.files import Sizes
from hostcall_service.store.summary import Summary

FILE_NAME = "job.json"
_DRAFT_NAME = "job.new"
_MAX_CLIENT_MARKS = 1024

log = structlog.get_logger()


class Metadata(msgspec.Struct):
    """The content of job.json. Its fields' names are part of the store's format."""

    uuid: str
    token: str  # by which its process asks again, if it has had no welcome
    identity: Identity
    pid: int
    uid: int
    user: str
    started: float
    state: State = "running"
    ended: float | None = None
    summary: Summary = msgspec.field(default_factory=Summary)  # once it has ended
    sequences: tuple[int, int, int, int] = (0, 0, 0, 0)  # where its logs ended
    sizes: Sizes = msgspec.field(default_factory=Sizes)  # of its files, once it has ended
    marks: list[Mark] = msgspec.field(default_factory=list)  # clients'; the job's own are notes
    run_end: RunEnd | None = None


_decode = msgspec.json.Decoder(Metadata).decode


def read(directory: Path) -> Metadata:
    with open(f"{directory}/{FILE_NAME}", "rb", buffering=0) as file:  # once for every job
        return _decode(file.readall())


def write(directory: Path, meta: Metadata, first: bool = False) -> None:
    """Replaces job.json. The first has no old content to lose, so an attach does not wait for the
    disk."""
    files.replace(directory / FILE_NAME, msgspec.json.encode(meta), synced=not first)


def never_written(directory: Path) -> bool:
    """Whether a kill or a power cut came while the job was made, and left nothing to read."""
    return all(file.name == _DRAFT_NAME or not file.stat().st_size for file in directory.iterdir())


class MetadataFile:
    """One job's job.json: its latest content, and getting that to the disk."""

    def __init__(self, directory: Path, current: Metadata, unsaved: set[MetadataFile]) -> None:
        self.current = current  # replaced whole, so that a reader needs no lock
        self._directory = directory
        self._unsaved = unsaved
        self._save_failed = False
        self._changing = threading.Lock()
        self._saving = threading.Lock()

    def change(self, **fields: object) -> None:
        """Changes fields in memory alone."""
        with self._changing:
            self.current = msgspec.structs.replace(self.current, **fields)

    def save_later(self) -> None:
        self._unsaved.add(self)

    def save(self) -> None:
        """Writes the file, or logs why it cannot and leaves it for later."""
        with self._saving:
            self._unsaved.discard(self)  # first, so that a later change is saved too
            try:
                with contextlib.suppress(FileNotFoundError):  # the job has been removed
                    write(self._directory, self.current)
                self._save_failed = False
            except OSError as error:
                if not self._save_failed:
                    job = self._directory.name
                    log.error("cannot save a job's state", job=job, reason=str(error))
                self._save_failed = True
                self.save_later()

    def add_time_mark(self, name: str, logs: Sequence[_native.Log]) -> None:
        """Sets a client's time mark at the end of the job's logs, unless it cannot be saved."""
        with self._saving:
            marks = [mark for mark in self.current.marks if mark.name != name]
            if len(marks) >= _MAX_CLIENT_MARKS:
                raise HostcallError(
                    f"job {self._directory.name} has {_MAX_CLIENT_MARKS} marks: reuse a name"
                )
            positions = logs[layout.PRINT_RING].position(), logs[layout.HEAP_RING].position()
            marks.append(Mark(name, *positions, time.time()))
            write(self._directory, msgspec.structs.replace(self.current, marks=marks))
            self.change(marks=marks)
        disk.sync(self._directory)
