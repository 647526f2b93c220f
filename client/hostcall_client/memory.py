"""Asking about each kind of memory, and saying which kinds an answer covers."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

from hostcall.errors import HostcallError
from hostcall.facts import reports
from hostcall.facts.stacks import origin
from hostcall.wire.queries import control, memory_kinds
from hostcall.wording.text import counted, size
from hostcall_client.checks import were_watched
from hostcall_client.daemons import Daemons

R = TypeVar("R", reports.Leak, reports.Allocs, reports.HeapHistory, reports.ErrorGroup)

_NEEDS_RUN = "that needs a GPU job under `hostcall run`, without --no-driver or --memory heap"
_NOT_EXACT = "some of the host's allocations are missing, so the result is not exact"
_WORDS = {"heap": "kernels' heap", "driver": "cudaMalloc and its kin", "pool": "frameworks' pools"}


def host_rows(
    daemons: Daemons,
    job: reports.JobInfo,
    request: control.HostRequest,
    kind: type[R],
    memory: str | None = None,
) -> list[R]:
    """Without `memory` they are for a view that has more to show: they are of every kind, and
    there are none if the daemon is too old or the books are damaged."""
    with contextlib.suppress(*([] if memory else [HostcallError])):
        wanted = memory_kinds.named(memory or "all")
        return [row for row in daemons.rows(job.host, request, kind) if row.memory in wanted]
    return []


def host_errors(daemons: Daemons, jobs: Sequence[reports.JobInfo]) -> list[reports.ErrorGroup]:
    return [
        error
        for job in jobs
        for error in host_rows(daemons, job, control.GetHostErrors(job=job.id), reports.ErrorGroup)
    ]


@dataclass
class Coverage:
    """What had books in a run's jobs, and what is held in those."""

    jobs: Sequence[reports.JobInfo]
    holdings: list[reports.Holding]

    @classmethod
    def of(cls, daemons: Daemons, jobs: Sequence[reports.JobInfo]) -> Coverage:
        holdings = []
        for job in jobs:
            with contextlib.suppress(HostcallError):
                holdings += daemons.rows(job.host, control.GetHoldings(job=job.id), reports.Holding)
        return cls(jobs, holdings)

    def is_tracked(self, kind: str) -> bool:
        if kind == "heap":
            return were_watched(self.jobs)
        return any(row.owner == "user" and row.memory == kind for row in self.holdings)

    def gap(self, kinds: Sequence[str]) -> str | None:
        """Why the host's blocks of those kinds are not all known."""
        if "driver" in kinds and not self.is_tracked("driver"):
            return f"cudaMalloc was not watched: {_NEEDS_RUN}"
        if "pool" in kinds and not self.is_tracked("pool"):
            return "no pool was watched: that needs a GPU job under `hostcall run --memory pool`"
        if "pool" in kinds and (pools := self._unwatched_pools()):
            return f"{pools[0].name}'s pool was not watched, and only its total is seen"
        if set(kinds) != {"heap"} and not all(row.exact for row in self.holdings):
            return _NOT_EXACT
        return None

    def growing(self, besides: Sequence[str] = ()) -> list[reports.Holding]:
        """Less the user's of those kinds. Most bytes first."""
        rows = (row for row in self.holdings if row.owner != "user" or row.memory not in besides)
        return sorted((row for row in rows if row.trend == "growing"), key=lambda row: -row.bytes)

    def grown(self) -> list[reports.Holding]:
        """Those whose lines grew for a long time, and no longer do. Most bytes first."""
        return sorted(
            (row for row in self.holdings if row.grew_to), key=lambda row: -(row.grew_to or 0)
        )

    def covered(self, kinds: Sequence[str]) -> str:
        """Such as `in kernels' heap`, and what that leaves out."""
        watched = [kind for kind in kinds if self.is_tracked(kind)] or kinds
        return "; ".join([f"in {_listed(watched)}", *self.others(watched)])

    def others(self, shown: Sequence[str]) -> list[str]:
        """What there is besides the user's blocks of those kinds."""
        facts = [] if all(row.exact for row in self.holdings) else [_NOT_EXACT]
        for kind in ("driver", "pool"):
            rows = [r for r in self.holdings if r.owner == "user" and r.memory == kind and r.blocks]
            if rows and kind not in shown:
                blocks = counted(sum(row.blocks for row in rows), "block")
                held = f"{size(sum(row.bytes for row in rows))} in {blocks}"
                if growing_rows := [row for row in rows if row.trend == "growing"]:
                    most = max(growing_rows, key=lambda row: row.bytes)
                    held += f", growing at {origin(most.stack)}, which has {size(most.bytes)}"
                facts.append(f"{_WORDS[kind]} hold {held} (leaks --memory {kind})")
        facts += (
            f"{origin(row.stack)} grew to {size(row.grew_to)} before it stopped or was freed"
            for row in self.grown()[:1]
            if row.grew_to
        )
        if not self.is_tracked("driver") and any(job.backend == "cuda" for job in self.jobs):
            facts.append(f"cudaMalloc and pools were not watched: {_NEEDS_RUN}")
        for name in dict.fromkeys(row.name for row in self._unwatched_pools()):
            rows = [row for row in self._unwatched_pools() if row.name == name]
            grows = [", growing" for row in rows if row.trend == "growing"][:1]
            held_now = sum(row.bytes for row in rows)
            total = f"{size(held_now)}{''.join(grows)}" if held_now else "all given back"
            can_be = name in ("PyTorch", "CuPy") and not self.is_tracked("pool")
            hint = ": `hostcall run --memory pool` sees inside" if can_be else ""
            facts.append(
                f"{name}'s pool was not watched, and only its total is seen ({total}){hint}"
            )
        growing = (row for row in self.growing() if row.owner == "library" or row.pinned)
        return facts + [str(row) for row in growing if row.owner != "user"]

    def apart(self) -> list[reports.Holding]:
        """What is held, and is not the user's."""
        return [row for row in self.holdings if row.owner != "user" and row.bytes]

    def _unwatched_pools(self) -> list[reports.Holding]:
        return [row for row in self.holdings if row.owner == "pool" and not row.pinned]


def is_leak(row: reports.Leak) -> bool:
    """Whether a check fails on it. A healthy program holds its weights in a pool until the end."""
    return row.exact and (row.memory != "pool" or row.trend == "growing")


def _listed(kinds: Sequence[str]) -> str:
    return ", or in ".join(_WORDS[kind] for kind in kinds)
