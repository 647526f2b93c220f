"""Getting a file or a folder to the disk."""

import contextlib
import os


def sync(path: os.PathLike[str] | str) -> None:
    with contextlib.suppress(FileNotFoundError):
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
