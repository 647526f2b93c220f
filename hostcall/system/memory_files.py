"""Files that are only in memory. Pythons that are built for an old C library, as conda's are, have
neither `os.memfd_create` nor the names of the seals."""

import ctypes
import fcntl
import os

_CLOSE_ON_EXEC, _ALLOW_SEALING = 1, 2
_ADD_SEALS, _GET_SEALS = 1033, 1034
_SIZE_SEALS = 1 | 2 | 4  # against further seals, shrinking and growing

_libc = ctypes.CDLL(None, use_errno=True)


def create(name: str, can_be_sealed: bool = False) -> int:
    """Its descriptor."""
    flags = _CLOSE_ON_EXEC | _ALLOW_SEALING * can_be_sealed
    if (descriptor := _libc.memfd_create(name.encode(), flags)) < 0:
        raise OSError(code := ctypes.get_errno(), os.strerror(code))
    return int(descriptor)


def create_sealed(name: str, size: int) -> int:
    """Of a size that nobody can change."""
    descriptor = create(name, can_be_sealed=True)
    try:
        os.ftruncate(descriptor, size)
        fcntl.fcntl(descriptor, _ADD_SEALS, _SIZE_SEALS)
    except OSError:
        os.close(descriptor)
        raise
    return descriptor


def is_size_sealed(descriptor: int) -> bool:
    return fcntl.fcntl(descriptor, _GET_SEALS) & _SIZE_SEALS == _SIZE_SEALS
