"""job.json: what the store knows of a job besides its logs."""

from __future__ import annotations

from pathlib import Path

import msgspec

from hostcall.wire.attach import Identity
from hostcall.wire.notes import Mark
from hostcall.wire.reports import State
from hostcall_service.store import files
from hostcall_service.store.files import Sizes
from hostcall_service.store.summary import Summary

FILE_NAME, _DRAFT_NAME = "job.json", "job.new"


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


def write(directory: Path, record: Record, first: bool = False) -> None:
    """The first has no old content to lose, so an attach does not wait for the disk."""
    files.replace(directory / FILE_NAME, msgspec.json.encode(record), synced=not first)


def never_written(directory: Path) -> bool:
    """Whether a kill or a power cut came while the job was made, and left nothing to read."""
    return all(file.name == _DRAFT_NAME or not file.stat().st_size for file in directory.iterdir())
