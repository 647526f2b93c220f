"""job.json: what the store knows of a job besides its logs."""

from __future__ import annotations

import os
from pathlib import Path

import msgspec

from hostcall.wire.attach import Identity
from hostcall.wire.notes import Mark
from hostcall.wire.reports import State
from hostcall_service.markers import Group

FILE_NAME = "job.json"


class Summary(msgspec.Struct):
    """The figures of `ps`, kept so that listing ended jobs opens none of their logs."""

    instrumented: bool = False
    lines: int = 0
    dropped: int = 0
    torn: int = 0
    dropped_exact: bool = True
    errors_complete: bool = True
    heap_complete: bool = True
    reserved_bytes: int = 0
    problems: list[str] = msgspec.field(default_factory=list)


class Record(msgspec.Struct):
    uuid: str
    identity: Identity
    pid: int
    uid: int
    user: str
    started: float
    state: State = "running"
    ended: float | None = None
    summary: Summary = msgspec.field(default_factory=Summary)  # once it has ended
    sequences: tuple[int, int, int, int] = (0, 0, 0, 0)  # where its logs ended
    markers: list[Group] = msgspec.field(default_factory=list)  # as they were at its end
    marks: list[Mark] = msgspec.field(default_factory=list)  # clients'; the job's own are notes


def read(directory: Path) -> Record:
    return msgspec.json.decode((directory / FILE_NAME).read_bytes(), type=Record)


def write(directory: Path, record: Record) -> None:
    replace_file(directory / FILE_NAME, msgspec.json.encode(record))


def replace_file(path: Path, content: bytes) -> None:
    """A kill leaves the old content or the new."""
    draft = path.with_suffix(".new")
    draft.write_bytes(content + b"\n")
    os.replace(draft, path)
