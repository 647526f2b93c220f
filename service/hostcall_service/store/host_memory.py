"""A job's allocation table at one moment: its sites and stacks, grouped by the user's line."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple

from hostcall.facts.memory import Trend
from hostcall.facts.stacks import Frame, is_library, users_frame
from hostcall.wire.layouts import allocation_table, texts
from hostcall.wording.text import decode
from hostcall_service.store.shared_files import ALLOCATIONS
from hostcall_service.store.stored_job import StoredJob

_MANY = 8  # blocks, or times that one has been replaced by a larger
_BRIEF = 64  # a part of the job's ticks
_OUR_HOOK = "/_hostcall_cupy_pool.py"  # the innermost frame of an array, in stores up to 0.2


class Line(NamedTuple):
    """What the sites of one row have in common."""

    memory: Literal["driver", "pool"]
    allocator: str  # the kind of the driver's block, or the pool's name
    frame: Frame | None


class HostMemory:
    """Sites are known by their indices."""

    def __init__(self, copied: bytes, native: texts.NativeFrames) -> None:
        self.table = allocation_table.AllocationTable(copied)
        self.sites = self.table.sites
        self.own_bytes = self.table.head.own_bytes
        self.exact = not self.table.head.flags & allocation_table.INCOMPLETE
        self.ticks = self.table.head.ticks
        self._native = native
        self._stacks: dict[int, list[Frame]] = {}
        self._lines: dict[int, Line] = {}

    @classmethod
    def of(cls, job: StoredJob) -> HostMemory | None:
        """None if it has no allocation table."""
        copied = ALLOCATIONS.read(job)
        return None if copied is None else cls(copied, job.contents_with_notes().native_frames)

    def at(self, failure: allocation_table.Failure) -> HostMemory:
        """With the accounts that the sites had then."""
        then = copy.copy(self)
        then.own_bytes, then.ticks = failure.own_bytes, failure.tick
        then.sites = [
            site._replace(
                frees=site.mallocs - site.blocks_at_failure, live_bytes=site.bytes_at_failure
            )
            for site in self.sites
        ]
        return then

    def stack(self, index: int) -> list[Frame]:
        """Of a site, or of a block's `freed_by`."""
        if (position := self.table.stack_position(index)) not in self._stacks:
            frames = self.table.texts.frames(position, self._native)
            self._stacks[position] = frames[bool(frames and frames[0].file.endswith(_OUR_HOOK)) :]
        return self._stacks[position]

    def name(self, index: int) -> str:
        """Of the library that owns the site's blocks, or of the pool that has them."""
        return decode(self.table.texts.name(self.sites[index].owner_name))

    def line(self, index: int) -> Line:
        if index not in self._lines:
            self._lines[index] = self._line(index)
        return self._lines[index]

    def _line(self, index: int) -> Line:
        kind, frame = self.sites[index].kind, users_frame(self.stack(index))
        if kind == allocation_table.POOLED:
            return Line("pool", self.name(index), frame)
        return Line("driver", allocation_table.KINDS.get(kind, "?"), frame)

    def users_sites(self) -> list[int]:
        """Those that have allocated."""
        return [
            i
            for i, site in enumerate(self.sites)
            if site.owner == allocation_table.USER and site.mallocs
        ]

    def by_line(self, indices: Iterable[int]) -> dict[Line, list[int]]:
        groups: dict[Line, list[int]] = {}
        for index in indices:
            groups.setdefault(self.line(index), []).append(index)
        return groups

    def by_stack(self, indices: Iterable[int]) -> list[list[int]]:
        """One stack can have several sites, as when a loop was unrolled."""
        groups: dict[object, list[int]] = {}
        for index in indices:
            key = (self.sites[index].kind, self.sites[index].owner_name, *self.stack(index))
            groups.setdefault(key, []).append(index)
        return [*groups.values()]

    def by_trend(self, indices: Iterable[int]) -> list[tuple[Line, Trend, list[int]]]:
        """For sites with live blocks. A line's growing sites are apart from its others."""
        rows: list[tuple[Line, Trend, list[int]]] = []
        for line, sites in self.by_line(indices).items():
            parts: dict[Trend, list[int]] = {"growing": [], "steady": [], "once": []}
            for same in self.by_stack(sites):
                parts[self.trend(same)] += same
            if parts["steady"]:
                parts["steady"] += parts.pop("once")
            rows += ((line, trend, part) for trend, part in parts.items() if part)
        return rows

    def trend(self, indices: Sequence[int]) -> Trend:
        """Of sites that stand for one."""
        if sum(self.sites[index].mallocs for index in indices) == 1:
            return "once"
        alone = ([index] for index in indices)
        return "growing" if any(map(self._grows, (indices, *alone))) else "steady"

    def has_grown(self, index: int) -> bool:
        """Whether it gathered blocks for a good part of the job, whatever it does now."""
        site = self.sites[index]
        is_long = (site.rise_tick - site.first_tick) * 4 >= self.ticks
        return is_long and site.most_blocks >= _MANY and 2 * site.last_rise > site.mallocs

    def has_levelled(self, index: int) -> bool:
        """Whether many of the steps have passed that once made it rise, as for a full cache."""
        site = self.sites[index]
        step = (site.rise_tick - site.first_tick) / max(site.most_blocks - 1, 1)
        is_late = (self.ticks - site.rise_tick) * _MANY > site.rise_tick - site.first_tick
        return is_late and self.ticks - site.rise_tick > _MANY * step and site.most_blocks > 1

    def _grows(self, indices: Sequence[int]) -> bool:
        sites = [self.sites[index] for index in indices]
        first = min(site.first_tick for site in sites)
        risen = max(site.rise_tick for site in sites)
        live = sum(site.live_blocks for site in sites)
        halfway = (first + self.ticks) / 2
        owner = sites[0].owner
        if owner == allocation_table.POOL and len(sites) > 1:
            return self._keep_rising(sites)
        stack = self.stack(indices[0])
        from_library = (
            sites[0].kind == allocation_table.POOLED and stack and is_library(stack[0].file)
        )
        from_user = owner == allocation_table.USER and not from_library
        enlarged = (s.enlargements >= _MANY and s.enlarged_tick >= halfway for s in sites)
        if from_user and live and any(enlarged):
            return True
        # As in a kernel's heap, a site that keeps its last few results stops rising early.
        rising = 2 * sum(site.last_rise for site in sites) > sum(site.mallocs for site in sites)
        accumulates = live > 1 and 2 * live > sum(site.most_blocks for site in sites)
        # Weights rise until their last allocation, and the job then goes on without more.
        if not (rising and accumulates and risen >= halfway):
            return False
        if owner == allocation_table.LIBRARY:  # which takes many at once as it is set up
            return risen - first > 2 * live
        # So do the results of one operation, or a model's layers, at the very end of a long job.
        if (risen - first) * _BRIEF < self.ticks:
            return from_user and live >= _MANY
        return owner != allocation_table.POOL or live > 2

    def _keep_rising(self, sites: Sequence[allocation_table.Site]) -> bool:
        """For a pool, which grows for whatever stack finds it full: in most of the last eighths."""
        ticks = (t for s in sites if s.live_blocks for t in (s.first_tick, s.rise_tick))
        return len({8 * tick // (self.ticks + 1) for tick in ticks} & {4, 5, 6, 7}) >= 3
