"""What `--memory` takes."""

import os
from collections.abc import Collection
from typing import Any

KINDS = ("heap", "driver", "pool")
CHOICES = (*KINDS, "all")
VARIABLE = "HOSTCALL_MEMORY"  # for the interposer, which reads no JSON


def checked(memory: str | None, by_launch: bool = False) -> Any:
    """The choice, as a request takes it."""
    choice = None if memory is None else str(memory).strip().lower()
    if choice not in (None, *CHOICES):
        raise ValueError(f"memory must be heap, driver, pool or all, not {memory!r}")
    if by_launch and choice in ("driver", "pool"):
        raise ValueError("only the kernels' heap has a row for each launch")
    return "heap" if by_launch else choice


def shown(memory: str | None) -> tuple[str, ...]:
    """The kinds that an answer has. With no choice, that is all of them."""
    choice = checked(memory)
    return KINDS if choice in (None, "all") else (choice,)


def judged(memory: str | None) -> tuple[str, ...]:
    """The kinds that a check can fail on. With no choice, that is the heap alone."""
    return shown("heap" if memory is None else memory)


def why_unwatched(kinds: Collection[str], has_interposer: bool) -> str | None:
    """Says so unless this process tracks those kinds of the host's memory."""
    chosen = os.environ.get(VARIABLE, "all") if has_interposer else "heap"
    if "pool" in kinds and chosen not in ("pool", "all"):
        return "pools are tracked only under `hostcall run`, with no flag that leaves them out"
    if "driver" in kinds and chosen == "heap":
        return "cudaMalloc is tracked only under `hostcall run`, without --no-driver"
    return None
