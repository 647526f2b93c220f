"""What a job leaves for a daemon that is away: its segment as a sparse file, named for its UUID,
with holes in place of all that is stored already."""

from __future__ import annotations

import ctypes
import os
from pathlib import Path

from hostcall import _native
from hostcall.wire.home import Home

DRAFT = ".new"


def directory(home: Home) -> Path:
    return home.store / "spool"


def write(home: Home, unique: str, segment: _native.Segment) -> None:
    draft = directory(home) / (unique + DRAFT)
    try:
        with draft.open("xb") as file:
            # For a daemon of another user. Nobody else can list the directory, or guess the name.
            os.fchmod(file.fileno(), 0o644)
            file.truncate(segment.size)
            for offset, size in segment.unstored():
                file.seek(offset)
                file.write((ctypes.c_char * size).from_address(segment.address + offset))
            file.flush()
            os.fsync(file.fileno())
        draft.rename(draft.with_name(unique))
    finally:
        draft.unlink(missing_ok=True)
