"""What `--memory` takes."""

from __future__ import annotations

import os
from collections.abc import Collection

KINDS = ("heap", "driver", "pool")
CHOICES = (*KINDS, "all")
VARIABLE = "HOSTCALL_MEMORY"  # for the interposer, which reads no JSON


def named(memory: str | None) -> tuple[str, ...]:
    """The kinds that a choice means. With none, that is the heap alone."""
    choice = "heap" if memory is None else str(memory).strip().lower()
    if choice not in CHOICES:
        raise ValueError(f"memory must be heap, driver, pool or all, not {memory!r}")
    return KINDS if choice == "all" else (choice,)


def why_unwatched(kinds: Collection[str], has_interposer: bool) -> str | None:
    """Says so unless this process keeps books of those kinds of the host's memory."""
    chosen = os.environ.get(VARIABLE, "driver") if has_interposer else "heap"
    if "pool" in kinds and chosen not in ("pool", "all"):
        return "pools have books only under `hostcall run --memory pool`"
    if "driver" in kinds and chosen == "heap":
        return "cudaMalloc has books only under `hostcall run`, without --no-driver"
    return None
