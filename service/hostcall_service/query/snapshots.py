"""A job's files as they stand at one moment, for `hostcall export`. Logs only grow, so a moment is
a size for each file."""

import contextlib
import os
import re
import time
from collections.abc import Iterator, Mapping
from pathlib import Path

import msgspec
from msgspec.structs import replace

from hostcall import _native as layout
from hostcall.errors import HostcallError
from hostcall.wire.queries import control
from hostcall_service import _native
from hostcall_service.store import files, ledger_updates, metadata, shared_files, warp_markers
from hostcall_service.store.contents import LOG_NAMES
from hostcall_service.store.siblings import Siblings
from hostcall_service.store.stored_job import StoredJob

# The name of a log's chunk, or of a checkpoint.
_CHUNK = re.compile(rf"({'|'.join(LOG_NAMES)}|books)\.([0-9a-f]{{16}})")


def take(job: StoredJob, siblings: Siblings) -> list[control.File]:
    """Lists the job's files with their sizes now. The small ones come with their content."""
    ledger = ledger_updates.update(job, siblings)
    with siblings.lock, ledger.lock:  # under which no checkpoint is made
        try:
            if ledger.lacks_later_frees():  # the copy may lack the siblings that made them
                ledger_updates.save(job, ledger, siblings)
            saved = True
        except OSError:  # a full disk is a good reason to copy a job
            saved = False
        meta = job.meta
        summary = job.summary()
        states = [_totals_and_end(ring) for ring in job.contents.logs]
        # Last, to have the sites of all those frames.
        states[layout.NOTE_RING] = _totals_and_end(job.contents_with_notes().logs[layout.NOTE_RING])
        ends = {name: end for name, (_, end) in zip(LOG_NAMES, states, strict=True)}
        chunks = list(_chunks(job.directory, ends))
        sizes = files.measure(job.directory)
    job.refresh_sizes()

    if not saved:
        summary = replace(summary, heap_complete=False)
    if meta.state == "running":
        printed, _ = states[layout.PRINT_RING]
        summary = replace(
            summary,
            lines=printed.records,
            dropped=printed.lost,
            torn=printed.torn,
            errors_complete=False,
            problems=[*summary.problems, "it was copied while it ran"],
        )
        sequences = tuple(totals.sequence for totals, _ in states)
        # The copy's daemon would otherwise wait for it to attach again.
        meta = replace(meta, state="lost", ended=time.time(), sequences=sequences)
    # Counted after the listing, since the client notices what goes later.
    evicted = job.contents.logs[layout.PRINT_RING].evicted()
    summary = replace(summary, evicted=min(evicted, summary.lines))
    made = {metadata.FILE_NAME: msgspec.json.encode(replace(meta, summary=summary, sizes=sizes))}
    if last := warp_markers.packed(job):
        made[warp_markers.FILE_NAME] = last
    made |= {each.name: last for each in shared_files.ALL if (last := each.packed(job))}
    return chunks + [control.File(name, len(data), data) for name, data in made.items()]


def read(job: StoredJob, request: control.ReadFile, most: int) -> bytes:
    """Reads part of a file, or nothing if it has been evicted since."""
    if not _CHUNK.fullmatch(request.name):
        raise HostcallError(f"a job has no file such as {request.name!r}")
    with contextlib.suppress(FileNotFoundError), open(job.directory / request.name, "rb") as file:
        return os.pread(file.fileno(), most, min(request.offset, 1 << 40))
    return b""


def _totals_and_end(ring: _native.Log) -> tuple[_native.Totals, int]:
    """The totals, and the end that they belong to."""
    while True:
        end = ring.end()
        totals = ring.totals()
        if ring.end() == end:
            return totals, end


def _chunks(directory: Path, ends: Mapping[str, int]) -> Iterator[control.File]:
    for name in sorted(os.listdir(directory)):
        if chunk := _CHUNK.fullmatch(name):
            with contextlib.suppress(FileNotFoundError):
                size = (directory / name).stat().st_size
                if chunk[1] in ends:
                    size = min(size, ends[chunk[1]] - int(chunk[2], 16))
                if size > 0:
                    yield control.File(name, size)
