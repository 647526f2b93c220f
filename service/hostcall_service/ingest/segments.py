"""Making segments, and checking what is shown as one."""

import contextlib
import os
import stat
from collections.abc import Iterator
from pathlib import Path

from hostcall import _native as layout
from hostcall.errors import HostcallError
from hostcall.system import memory_files
from hostcall.wire.jobs import spool


def create(shift: int, offered: int | None = None) -> int:
    """A job may offer the memory, whose pages it has then had made ahead."""
    if offered is None:
        return memory_files.create_sealed("hostcall", layout.segment_bytes(shift))
    check(offered, shift)
    return os.dup(offered)


def _sealed(size: int, source: int) -> int:
    """New shared memory, with a copy of the source's data."""
    descriptor = memory_files.create_sealed("hostcall", size)
    try:
        spool.copy_data(source, descriptor)
    except OSError:
        os.close(descriptor)
        raise
    return descriptor


def check(descriptor: int, shift: int) -> None:
    _check_image(descriptor, shift)
    sealed = memory_files.is_size_sealed(descriptor)
    # A segment that shrank under the daemon would kill it with SIGBUS, as would huge pages that
    # have run out.
    if not sealed or os.fstatvfs(descriptor).f_bsize != os.sysconf("SC_PAGE_SIZE"):
        raise HostcallError("that is not the job's segment")


def from_spool(path: Path, uid: int, shift: int) -> int:
    """Copies a spool file into a new segment, since the file's owner could still shrink it."""
    with _opened(path, uid) as source:
        _check_image(source, shift)
        return _sealed(layout.segment_bytes(shift), source)


def shared_from_spool(path: Path, uid: int, most_bytes: int) -> int:
    """The same for a launch log or an allocation table."""
    with _opened(path, uid) as source:
        return _sealed(min(os.fstat(source).st_size, most_bytes), source)


@contextlib.contextmanager
def _opened(path: Path, uid: int) -> Iterator[int]:
    source = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    try:
        about = os.fstat(source)
        if not stat.S_ISREG(about.st_mode) or about.st_uid != uid:
            raise HostcallError("it is not a file of the job's user")
        yield source
    finally:
        os.close(source)


def _check_image(descriptor: int, shift: int) -> None:
    version = int.from_bytes(os.pread(descriptor, 4, 0), "little")
    if version and version != layout.LAYOUT_VERSION:
        raise HostcallError(f"this daemon cannot read segment layout {version}")
    if os.fstat(descriptor).st_size != layout.segment_bytes(shift):
        raise HostcallError("that is not the job's segment")
