"""Results that appear whole or not at all. Each is made under another name, and then renamed."""

import contextlib
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

from hostcall.errors import HostcallError
from hostcall.system.disk import draft_in, replacing, sync


@contextlib.contextmanager
def text_file(path: Path) -> Iterator[TextIO]:
    if path.exists() and not path.is_file():  # a rename would put a file in a device's place
        raise HostcallError(f"cannot write {path}: it is not a regular file")
    if path.exists() and not os.access(path, os.W_OK):
        raise HostcallError(f"cannot write {path}: it is read-only")
    target = Path(os.path.realpath(path))
    with replacing(target) as draft, open(draft, "x", encoding="utf-8", newline="\n") as file:
        if target.exists():
            shutil.copymode(target, draft)
        yield file
        file.flush()
        os.fsync(file.fileno())


@contextlib.contextmanager
def directory(path: Path) -> Iterator[Path]:
    """One that is there already is filled, since it may be a mount point or a shell's own."""
    there = os.path.lexists(path)
    if there and (not path.is_dir() or any(path.iterdir())):
        raise HostcallError(f"{path} exists, and is not an empty directory: name a new one")
    draft = draft_in(path if there else path.parent)
    draft.mkdir(0o700)
    try:
        yield draft
        for made in (*draft.rglob("*"), draft):
            sync(made)
        if there:
            for made in sorted(draft.iterdir(), key=Path.is_dir):  # the jobs last, all at once
                made.rename(path / made.name)
        else:
            draft.rename(path)
    finally:
        shutil.rmtree(draft, ignore_errors=True)
