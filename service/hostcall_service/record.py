"""job.json: what the store knows of a job besides its logs."""

from __future__ import annotations

import os
from pathlib import Path

import msgspec

from hostcall.wire.attach import Identity
from hostcall.wire.notes import Mark
from hostcall.wire.reports import State
from hostcall_service.files import Sizes
from hostcall_service.summary import Summary

FILE_NAME, DRAFT_NAME = "job.json", "job.new"


class Record(msgspec.Struct):
    uuid: str
    token: str  # the job's own name for this attachment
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


_decode = msgspec.json.Decoder(Record).decode


def read(directory: Path) -> Record:
    with open(f"{directory}/{FILE_NAME}", "rb", buffering=0) as file:  # once for every job
        return _decode(file.readall())


def write(directory: Path, record: Record) -> None:
    replace_file(directory / FILE_NAME, msgspec.json.encode(record))


def replace_file(path: Path, content: bytes) -> None:
    """A kill leaves the old content or the new."""
    draft = path.with_suffix(".new")
    draft.write_bytes(content + b"\n")
    os.replace(draft, path)
