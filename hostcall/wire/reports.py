"""The rows of the daemon's reports. Their fields are the keys that `--json` prints.

Times are Unix seconds.
"""

from __future__ import annotations

from typing import Literal

import msgspec

from hostcall.text import counted, place

Index = tuple[int, int, int]
State = Literal["running", "exited", "lost"]


class Row(msgspec.Struct, kw_only=True):
    """Something about one attachment."""

    job: str
    rank: int | None
    device: int


class JobInfo(Row, kw_only=True):
    id: str
    name: str
    pid: int
    user: str
    started: float
    ended: float | None
    backend: str
    labels: dict[str, str]
    state: State
    instrumented: bool  # whether it has loaded any call site
    lines: int  # printf calls that are stored
    dropped: int  # printf calls that are not, for whatever reason
    torn: int  # of those, the ones that a fault or a kill cut short
    dropped_exact: bool  # False: at least that many
    errors_complete: bool
    heap_complete: bool
    problems: list[str]


class ThreadId(msgspec.Struct):
    block: Index
    thread: Index


class ErrorGroup(Row, kw_only=True):
    kind: str
    kernel: str | None
    file: str | None
    line: int | None
    message: str
    count: int  # failing threads; a lower bound for a fatal kind
    threads: list[ThreadId]  # the first few
    time: float | None
    launch: int | None

    def __str__(self) -> str:
        where = f" at {place(self.file, self.line)}" if self.file else ""
        text = f"{self.kind} in {self.kernel or 'an unknown kernel'}{where}: {self.message}"
        if not self.threads:
            return text
        first = self.threads[0]
        return (
            f"{text} ({counted(self.count, 'thread')}, "
            f"first in block {list(first.block)}, thread {list(first.thread)})"
        )


class Allocs(Row, kw_only=True):
    kernel: str | None
    mallocs: int
    frees: int
    live_blocks: int
    live_bytes: int
    peak_bytes: int
    exact: bool


class Leak(Row, kw_only=True):
    kernel: str | None
    file: str | None
    line: int | None
    blocks: int
    bytes: int
    exact: bool


class Block(Row, kw_only=True):
    address: int
    bytes: int
    kernel: str | None
    file: str | None
    line: int | None
    launch: int
    block: Index
    thread: Index
    time: float


class Status(msgspec.Struct):
    pid: int
    version: str
    home: str
    started: float
    on_demand: bool
    jobs: int
    running: int
    store_format: int
    store_bytes: int
