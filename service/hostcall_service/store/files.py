"""A job's directory as so many bytes: measuring it, and getting it to the disk."""

import contextlib
import os
from pathlib import Path

import msgspec

from hostcall.system.disk import sync

CHECKPOINT = "books."  # a checkpoint's name: this, and then the offset that it has reached
_BLOCK_BYTES = 4096  # what a file or a directory takes besides its content, at most


class Sizes(msgspec.Struct, frozen=True):
    """The bytes of a job's files, and the offsets that say how much of its heap log can go."""

    total: int = 0
    output: int = 0
    heap: int = 0
    heap_start: int = 0  # offsets in the heap log
    heap_last: int = 0  # where its last chunk starts
    checkpoint: int = 0

    @property
    def heap_end(self) -> int:
        return self.heap_start + self.heap

    @property
    def heap_covered(self) -> bool:
        """Whether the checkpoint stands for some of the heap frames that are left."""
        return self.heap_start < self.checkpoint


def measure(directory: Path) -> Sizes:
    total = _BLOCK_BYTES
    output = heap = checkpoint = 0
    starts = []
    for entry in os.scandir(directory):
        with contextlib.suppress(FileNotFoundError, ValueError):
            size = entry.stat().st_size
            (kind, _, offset) = entry.name.partition(".")
            total += size + -size % _BLOCK_BYTES
            if kind == "print":
                output += size
            elif kind == "heap":
                starts.append(int(offset, 16))
                heap += size
            elif entry.name.startswith(CHECKPOINT):
                checkpoint = max(checkpoint, int(offset, 16))
    starts = starts or [checkpoint]
    return Sizes(total, output, heap, min(starts), max(starts), checkpoint)


def read_if_present(path: Path) -> bytes | None:
    try:
        return path.read_bytes()
    except FileNotFoundError:
        return None


def replace(path: Path, content: bytes, synced: bool = True, ending: bytes = b"\n") -> None:
    """Writes a file whole. A kill leaves the old content or the new, and with `synced` so does a
    power cut."""
    draft = path.with_suffix(".new")
    draft.write_bytes(content + ending)
    if synced:
        sync(draft)
    os.replace(draft, path)


def sync_changes(directory: Path, since: float) -> None:
    with contextlib.suppress(FileNotFoundError):
        for entry in os.scandir(directory):
            with contextlib.suppress(FileNotFoundError):
                if entry.stat().st_mtime >= since:
                    sync(entry.path)
        sync(directory)
