"""The limits of `ulimit` that hostcall's own processes inherit from whoever starts them."""

from __future__ import annotations

import contextlib
import math
import resource
import sys

# Those that would stop a daemon or a companion. Shared memory counts as a file.
_KINDS = (resource.RLIMIT_FSIZE, resource.RLIMIT_AS, resource.RLIMIT_DATA, resource.RLIMIT_CPU)
_NONE = resource.RLIM_INFINITY


def lift() -> None:
    """Raises this process's as far as it may."""
    for kind in _KINDS:
        hard = resource.getrlimit(kind)[1]
        resource.setrlimit(kind, (hard, hard))
    # Python would leave a compiled module cut short, and fail to import it ever after.
    sys.dont_write_bytecode |= resource.getrlimit(resource.RLIMIT_FSIZE)[0] != _NONE


def are_tighter(pid: int) -> bool:
    """Whether that process is held to less than one that this process started would be."""

    def hard_limits(of: int) -> list[float]:
        found = (resource.prlimit(of, kind)[1] for kind in _KINDS)
        return [math.inf if limit == _NONE else limit for limit in found]

    with contextlib.suppress(OSError):
        its, ours = hard_limits(pid), hard_limits(0)
        return its != ours and all(theirs <= own for theirs, own in zip(its, ours, strict=True))
    return False
