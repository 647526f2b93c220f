"""What a job leaves for a daemon that is away: its segment as a sparse file, named for its UUID,
with holes in place of all that is stored already. Files that go with it add a suffix to that name,
and are written first."""

import contextlib
import ctypes
import errno
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import BinaryIO

from hostcall import _native
from hostcall.wire.homes.home import Home
from hostcall.wire.jobs.attach import Share, SharedKind

DRAFT = ".new"
SHARED: dict[SharedKind, str] = {
    "launches": ".launches",
    "allocations": ".books",
    "stalls": ".stalls",
}
DIED = ".died"  # it is empty, and says that the job's process did not close it
SUFFIXES = *SHARED.values(), DIED  # of the files that go with a segment


def directory(home: Home) -> Path:
    return home.store / "spool"


def write(
    home: Home, unique: str, segment: _native.Segment, shared: Mapping[Share, int], has_died: bool
) -> None:
    path = directory(home) / unique
    for share, descriptor in shared.items():
        with _writing(path, SHARED[share.kind]) as file:
            file.truncate(os.fstat(descriptor).st_size)
            copy_data(descriptor, file.fileno())
    if has_died:
        with _writing(path, DIED):
            pass
    with _writing(path, "") as file:
        file.truncate(segment.size)
        for offset, size in segment.unstored():
            file.seek(offset)
            file.write((ctypes.c_char * size).from_address(segment.address + offset))


def copy_data(source: int, target: int) -> None:
    """All but the holes."""
    at = 0
    while True:
        try:
            at = os.lseek(source, at, os.SEEK_DATA)
        except OSError as error:
            if error.errno == errno.ENXIO:  # only a hole is left
                return
            raise
        size = min(os.lseek(source, at, os.SEEK_HOLE) - at, 1 << 20)
        at += os.pwrite(target, os.pread(source, size, at), at) or 1


@contextlib.contextmanager
def _writing(path: Path, suffix: str) -> Iterator[BinaryIO]:
    draft = path.with_suffix(DRAFT)
    try:
        with draft.open("xb") as file:
            # For a daemon of another user. Nobody else can list the directory, or guess the name.
            os.fchmod(file.fileno(), 0o644)
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.rename(path.with_suffix(suffix))
    finally:
        draft.unlink(missing_ok=True)
