"""Getting a file or a folder to the disk, and putting a file in its place only once it is whole."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path


def sync(path: os.PathLike[str] | str) -> None:
    with contextlib.suppress(FileNotFoundError):
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def draft_in(parent: Path) -> Path:
    """A name that nothing has."""
    return parent / f".hostcall-draft-{os.urandom(6).hex()}"


@contextlib.contextmanager
def replacing(target: Path) -> Iterator[Path]:
    """Where to make a file that then takes the target's place, unless the block raises."""
    draft = draft_in(target.parent)
    try:
        yield draft
        draft.replace(target)
    finally:
        with contextlib.suppress(OSError):  # which would hide why it could not be made
            draft.unlink()
