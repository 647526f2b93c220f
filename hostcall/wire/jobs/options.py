"""Checking what `attach` was given, before anything is set up."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from hostcall import _native

HEAPS = ("device", "host", "cuda")
MIN_RING_BYTES = _native.UNIT_BYTES << _native.MIN_SHIFT
MAX_RING_BYTES = _native.UNIT_BYTES << _native.MAX_SHIFT
MAX_PATIENCE = 86_400.0


@dataclass(frozen=True)
class Options:
    """A job's settings, as docs/reference/python.md describes them for `attach`."""

    echo: bool = True
    ring_bytes: int = 32 << 20
    on_full: str = "wait"
    patience: float = 10.0
    heap: str = "device"
    heap_limit: int | None = None
    heap_reserve: int = 0
    boundscheck: bool = True
    heap_guard: bool = False
    echo_to: str = "stdout"

    def __post_init__(self) -> None:
        _one_of("on_full", self.on_full, ("wait", "drop"))
        _one_of("echo_to", self.echo_to, ("stdout", "stderr"))
        _one_of("heap", self.heap, HEAPS)
        if self.heap_guard and self.heap == "cuda":
            raise ValueError("heap_guard needs hostcall's allocator, and so not the heap 'cuda'")
        if not MIN_RING_BYTES <= self.ring_bytes <= MAX_RING_BYTES:
            raise ValueError(f"ring_bytes must be from 64 KiB to 1 GiB, not {self.ring_bytes:,}")
        if not 1e-3 <= self.patience <= MAX_PATIENCE:
            raise ValueError(f"patience must be from 0.001 seconds to a day, not {self.patience}")
        if self.heap_limit is not None and not _native.PAGE_BYTES <= self.heap_limit < 1 << 63:
            raise ValueError(f"heap_limit must be 64 KiB or more, not {self.heap_limit:,} bytes")
        most = (
            0
            if self.heap == "cuda"
            else self.heap_limit or _native.MAX_GROUPS * _native.GROUP_BYTES
        )
        if not 0 <= self.heap_reserve <= most:
            raise ValueError(f"heap_reserve must be from 0 to {most:,} bytes for this heap")

    @property
    def shift(self) -> int:
        """Rings are rounded up to a power of two."""
        return math.ceil(math.log2(self.ring_bytes / _native.UNIT_BYTES))


def _one_of(name: str, value: str, choices: Sequence[str]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be {' or '.join(map(repr, choices))}, not {value!r}")
