"""A copy of a run's files, as a store of its own. docs/reference/store.md describes them."""

import json
import re
import shutil
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from hostcall.errors import HostcallError
from hostcall.facts.jobs import JobInfo, Status
from hostcall.wire.queries import control
from hostcall.wire.queries.connection import Connection
from hostcall.wording.text import remark
from hostcall_client import progress
from hostcall_client.daemons import Daemons
from hostcall_client.export import atomic

_PLAIN_NAME = re.compile(r"[0-9a-z]{1,32}(\.[0-9a-z]{1,32})?")
_RECORD = "job.json"
_CHECKPOINT = "books."  # the start of its file's name
_HEAP_FILES = (_CHECKPOINT, "heap.")
_ATTEMPTS = 3


def write(daemons: Daemons, jobs: Sequence[JobInfo], path: Path) -> None:
    if len({job.id for job in jobs}) < len(jobs):
        raise HostcallError("two daemons have a job of the same id: export them one at a time")
    connections = {daemons.connection_to(job) for job in jobs}
    formats = {each.one(control.GetStatus(), Status).store_format for each in connections}
    if len(formats) > 1:
        raise HostcallError("the daemons' stores differ in format: export them one at a time")
    remarks = []
    with atomic.directory(path) as draft:
        (draft / "store.json").write_text(json.dumps({"format": formats.pop()}) + "\n")
        # Oldest first, so that no job's ledger has read more of a later one than is copied.
        for number, job in enumerate(jobs, 1):
            with progress.showing(f"Copying job {number} of {len(jobs)}") as bar:
                copy = _Copy(
                    daemons.connection_to(job), job.id, draft / "jobs" / _checked_name(job.id), bar
                )
                remarks += [f"job {job.id}: {problem}" for problem in copy.make()]
    for text in remarks:
        remark(text)


@dataclass
class _Copy:
    """Copies one job's files, which eviction may delete at any time."""

    connection: Connection
    job: str
    directory: Path
    bar: progress.Progress

    def make(self) -> list[str]:
        """Returns what the copy lacks."""
        # The heap's files come first. If a new checkpoint replaces them, it has all they had.
        for _ in range(_ATTEMPTS):
            files = self._begin()
            heap = sorted(name for name in files if name.startswith(_HEAP_FILES))
            lost = [name for name in heap if not self._fetch(files[name])]
            if not lost:
                break
        # Oldest first, to stay ahead of eviction.
        short = [name for name in sorted(files.keys() - heap) if not self._fetch(files[name])]
        problems = []
        if lost:
            problems.append("some of its heap records were evicted while it was copied")
        if short:
            problems.append("some of its output was evicted while it was copied")
        if problems:
            self._amend(problems, exact=not lost)
        return problems

    def _begin(self) -> dict[str, control.File]:
        listed = self.connection.rows(control.GetFiles(job=self.job), control.File)
        files = {_checked_name(file.name): file for file in listed}
        if _RECORD not in files:
            raise HostcallError(f"the daemon has sent no {_RECORD} for job {self.job}")
        shutil.rmtree(self.directory, ignore_errors=True)
        self.directory.mkdir(parents=True)
        self.bar.done = 0
        self.bar.total = sum(file.size for file in listed)
        return files

    def _fetch(self, file: control.File) -> bool:
        """Returns whether all of it was still there."""
        path = self.directory / file.name
        with open(path, "wb") as copy:
            for piece in self._pieces(file):
                copy.write(piece)
                self.bar.done += len(piece)
            size = copy.tell()
        # A checkpoint can be rewritten under its name, and its checksums would pass a mix of two.
        if file.name.startswith(_CHECKPOINT) and not self._still_has(file, path):
            size = 0
        if not size:  # what is left of a log is of use, since readers pass over a torn batch
            path.unlink()
        return size == file.size

    def _still_has(self, file: control.File, path: Path) -> bool:
        with open(path, "rb") as copy:
            is_same = all(copy.read(len(piece)) == piece for piece in self._pieces(file))
            return is_same and not copy.read(1) and not self._read(file.name, file.size)

    def _pieces(self, file: control.File) -> Iterator[bytes]:
        if file.content is not None:
            yield file.content
            return
        offset = 0
        while offset < file.size and (piece := self._read(file.name, offset)):
            yield piece[: file.size - offset]  # a running job's log has grown since
            offset += len(piece)

    def _read(self, name: str, offset: int) -> bytes:
        return self.connection.one(control.ReadFile(job=self.job, name=name, offset=offset), bytes)

    def _amend(self, problems: list[str], exact: bool) -> None:
        """Notes in the copy what it lacks, since no gap would show a lost checkpoint."""
        path = self.directory / _RECORD
        record = json.loads(path.read_bytes())
        record["summary"]["problems"] += problems
        record["summary"]["heap_complete"] &= exact
        path.write_text(json.dumps(record) + "\n")


def _checked_name(name: str) -> str:
    if not _PLAIN_NAME.fullmatch(name):
        raise HostcallError(f"the daemon names a file {name!r}, which no store has")
    return name
