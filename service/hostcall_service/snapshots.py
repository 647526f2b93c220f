"""A job's files as they stand at one moment, for `hostcall export`. Logs only grow, so a moment is a
size for each file."""

from __future__ import annotations

import contextlib
import os
import re
import time
from collections.abc import Sequence

import msgspec

from hostcall import _native as layout
from hostcall.errors import HostcallError
from hostcall.wire import control
from hostcall_service import bookkeeping, files, markers, record
from hostcall_service.contents import LOG_NAMES
from hostcall_service.stored_job import StoredJob

_CHUNK = re.compile(rf"({'|'.join(LOG_NAMES)}|books)\.([0-9a-f]{{16}})")


def take(job: StoredJob, kin: Sequence[StoredJob]) -> list[control.File]:
    books = bookkeeping.update(job, kin)
    with books.lock:  # under which no checkpoint is made
        # The copy may lack the later attachments that have freed its blocks.
        if any(books.follows(other.id) for other in kin):
            books.save()
        stored, summary, logs = job.record, job.summary(), job.contents.logs
        sequences = [ring.totals().sequence for ring in logs]
        ends = {name: ring.end() for name, ring in zip(LOG_NAMES, logs, strict=True)}
        ends["note"] = job.noted().logs[layout.NOTE_RING].end()  # last, to have all those sites
        found = []
        for entry in os.scandir(job.directory):
            with contextlib.suppress(FileNotFoundError):
                if chunk := _CHUNK.fullmatch(entry.name):
                    most = ends[chunk[1]] - int(chunk[2], 16) if chunk[1] in ends else 1 << 62
                    found += [control.File(entry.name, min(entry.stat().st_size, most))] * (
                        most > 0
                    )

    if stored.state == "running":
        problems = [*summary.problems, "it was copied while it ran"]
        summary = msgspec.structs.replace(summary, problems=problems, errors_complete=False)
        changes = {"state": "lost", "ended": time.time(), "sequences": tuple(sequences)}
        stored = msgspec.structs.replace(stored, **changes)
    sizes = files.measure(job.directory)
    stored = msgspec.structs.replace(stored, summary=summary, sizes=sizes)
    contents = {record.FILE_NAME: msgspec.json.encode(stored)}
    if last := job.where():
        contents[markers.FILE_NAME] = markers.encode(last)
    return found + [control.File(name, len(data), data) for name, data in contents.items()]


def read(job: StoredJob, request: control.ReadFile, most: int) -> bytes:
    """Nothing, if the file has been evicted since."""
    if not _CHUNK.fullmatch(request.name):
        raise HostcallError(f"a job has no file such as {request.name!r}")
    with contextlib.suppress(FileNotFoundError), open(job.directory / request.name, "rb") as file:
        return os.pread(file.fileno(), most, min(request.offset, 1 << 40))
    return b""
