"""Launches of kernels."""

from typing import Literal

import msgspec

from hostcall.facts.rows import Index, Row
from hostcall.facts.stacks import Frame
from hostcall.wording.kernel_names import short_name

LaunchState = Literal["done", "running", "queued", "failed", "unknown"]


class Launch(Row, kw_only=True):
    """A launch of a kernel, and the host's stack that made it."""

    launch_number: int
    kernel: str | None
    grid_dim: Index
    block_dim: Index
    stream: int
    time: float
    state: LaunchState
    stack: list[Frame]


class Candidate(msgspec.Struct):
    """A launch that may be the one behind an error, or the one that runs."""

    launch_number: int
    kernel: str | None
    stack: list[Frame]
    kernels: int = 1  # more for a replay of a graph, which has the numbers from this one on
    # These two are given where a fault's candidates are in several contexts of a process.
    job: str | None = None
    device: int | None = None

    def __str__(self) -> str:
        if self.kernels == 1:
            return f"launch {self.launch_number:,}, {short_name(self.kernel)}"
        last = self.launch_number + self.kernels - 1
        return f"launches {self.launch_number:,} to {last:,}, a replay of a graph"
