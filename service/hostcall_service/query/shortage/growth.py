"""Finding the lines whose blocks have grown from step to step, until an allocation failed.

A model's layers also allocate again and again from one stack, and free nothing meanwhile. They are
told apart by the loop that they are in: all that repeats there lies inside one call of a framework.
"""

import functools
import re
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from hostcall.facts.shortage import Growth, Holder
from hostcall.facts.stacks import Frame, is_library, own_frames
from hostcall.wire.jobs.notes import Surveyed
from hostcall.wire.layouts.allocation_table import Failure
from hostcall_service.query.shortage.moment import Moment

_LEAST_STEPS, _LATE_STEPS = 3, 3
_MOST_TRIED, _MOST_KEPT = 24, 4
_CALLS_MODEL = "_call_impl"
_MAKES_WEIGHTS = ("__init__", "_apply")
# Calls that go through a model's layers or weights once.
_ONCE_THROUGH = re.compile(
    r"/torch/(nn/modules/|optim/|autograd/|serialization\.py|utils/checkpoint\.py)"
    r"|/safetensors/|/transformers/modeling_utils\.py|/accelerate/(big_modeling\.py|utils/)"
    r"|/(flax|optax|equinox)/|/jax/_src/tree(_util)?\.py"
)


@dataclass
class _Site:
    index: int
    path: list[Frame]  # its stack, outermost first
    mallocs: int
    first_tick: int
    last_time: int


def growths(moment: Moment, failure: Failure, survey: Surveyed) -> list[Growth]:
    found = _Search(moment, failure, survey).growths()
    return sorted(found, key=lambda each: -each.bytes)[:_MOST_KEPT]


class _Search:
    def __init__(self, moment: Moment, failure: Failure, survey: Surveyed) -> None:
        self._moment, self._failure, self._survey = moment, failure, survey
        self._memory, self._accounts = moment.memory, moment.memory.sites
        self._sites = [*map(self._site, moment.users_sites())]
        wanted = {address for each in survey.holders for address in each.addresses}
        live = (block for each in self._sites if wanted for block in moment.live[each.index])
        self._held = {block.address: block for block in live if block.address in wanted}
        self._shared_by_all = len(_common([each.path for each in self._sites if each.path]))

    def growths(self) -> Iterator[Growth]:
        left = [each for each in self._sites if self._accumulates(each.index)]
        left.sort(key=lambda each: -self._accounts[each.index].live_bytes)
        for _ in range(_MOST_TRIED):
            if not left:
                return
            loop = self._in_loop_with(first := left[0])
            depth = self._depth_of_line(first, loop)
            line = first.path[: depth + 1]
            in_line = {
                first.index,
                *(each.index for each in loop if each.path[: len(line)] == line),
            }
            group = [each for each in left if each.index in in_line]
            left = [each for each in left if each.index not in in_line]
            if growth := self._as_growth(group, loop, line):
                yield growth

    def _site(self, index: int) -> _Site:
        account, is_failed = self._accounts[index], index == self._failure.site
        last = self._failure.time if is_failed else self._moment.last_time(index)
        path = self._memory.stack(index)[::-1]
        return _Site(index, path, account.mallocs, account.first_tick, last)

    def _accumulates(self, index: int) -> bool:
        """It holds as many as ever, has never let go of most, and has risen as lately as usual."""
        site = self._accounts[index]
        if site.live_blocks < _LEAST_STEPS or 4 * site.live_blocks < 3 * site.most_blocks:
            return False
        if site.mallocs - site.last_rise > _LATE_STEPS * site.mallocs / max(site.most_blocks, 1):
            return False
        times = [each.time for each in self._moment.live[index]]
        earliest = min((each.time for each in self._moment.freed[index]), default=2**64)
        if not times or not self._moment.is_whole(index):
            return True
        # What it holds must not all be from its last round of several.
        is_from_start = site.live_blocks == site.mallocs or times[0] <= earliest
        return is_from_start or times[0] - earliest <= (times[-1] - times[0]) / 2

    def _in_loop_with(self, first: _Site) -> list[_Site]:
        """The sites that have allocated again and again while it has."""
        middle_tick = (first.first_tick + self._last_rise(first)) / 2
        blocks = self._moment.live[first.index]
        middle = blocks[len(blocks) // 2].time if blocks else 0
        return [
            each
            for each in self._sites
            if each is first
            or (
                each.mallocs >= _LEAST_STEPS
                and each.first_tick <= middle_tick
                and each.last_time >= middle
            )
        ]

    def _last_rise(self, site: _Site) -> int:
        return min(self._accounts[site.index].rise_tick, self._failure.tick)

    def _depth_of_line(self, first: _Site, loop: Sequence[_Site]) -> int:
        """The outermost of the user's frames that tells it from the loop's other lines, or else
        from the job's. It is outside the model, if any is."""
        own = {*own_frames(first.path[::-1])}
        depths = [depth for depth, frame in enumerate(first.path) if frame in own]
        outside = [depth for depth in depths if depth < _framework_at(first.path)] or depths
        shared = len(_common([each.path for each in loop if each.path]))
        if shared > max(outside, default=0):
            shared = self._shared_by_all
        return next(
            (d for d in outside if d >= shared), outside[-1] if outside else len(first.path)
        )

    def _as_growth(self, group: list[_Site], loop: list[_Site], line: list[Frame]) -> Growth | None:
        first = group[0]
        holder = self._holder_of(group, loop)
        body = _common([each.path for each in loop if each.path])
        if (at := _framework_at(body)) < len(body) and not _is_kept_outside(holder, body, at):
            return None
        if all(map(self._builds_model, loop)):
            return None
        rounds = min(each.mallocs for each in loop)
        last_rise = max(map(self._last_rise, group))
        late = _LATE_STEPS * (last_rise - first.first_tick) / max(rounds - 1, 1)
        if self._failure.tick - last_rise > late:
            return None  # as a cache that is full
        is_sure = self._has_failed_in(loop, first)
        has_work = any(_framework_at(each.path) < len(each.path) for each in loop)
        if not (is_sure or has_work):
            return None  # as weights that a loop has made
        # A compiler can give a loop's first round code of its own.
        peeled = [
            self._accounts[each.index]
            for each in self._sites
            if each.path == first.path and each.mallocs < _LEAST_STEPS
        ]
        accounts = [*(self._accounts[each.index] for each in group), *peeled]
        steps = _steps(loop, line, holder)
        return Growth(
            stack=first.path[::-1],
            line=line[-1] if line and not is_library(line[-1].file) else None,
            bytes=sum(each.live_bytes for each in accounts) - sum(map(self._outlier, group)),
            blocks=sum(each.live_blocks for each in accounts),
            steps=steps and steps + max((each.mallocs for each in peeled), default=0),
            holder=holder,
            is_sure=is_sure,
        )

    def _builds_model(self, site: _Site) -> bool:
        """It is in a layer's constructor, or in a loop of one of the user's."""
        makers = (frame for frame in site.path if frame.function in _MAKES_WEIGHTS)
        return any(_goes_through(each.file) or self._has_failed_around(each) for each in makers)

    def _has_failed_around(self, frame: Frame) -> bool:
        """Whether Python has seen the failure in a loop that has this line."""
        loops = (each for each in self._survey.loops if each[0] == ascii(frame.file)[1:-1])
        return any(start <= (frame.line or 0) <= end for _, start, end in loops)

    def _outlier(self, site: _Site) -> int:
        """The bytes of a block that dwarfs the others, as of a long batch or cuBLAS's workspace."""
        *others, largest = sorted(each.size for each in self._moment.live[site.index]) or [0]
        return largest if largest > 4 * max(others, default=largest) else 0

    def _has_failed_in(self, loop: Sequence[_Site], first: _Site) -> bool:
        lines = own_frames(self._memory.stack(self._failure.site))
        alike = (each for each in loop if not lines or lines[0] in each.path)
        if any(own_frames(each.path[::-1]) == lines for each in alike):
            return True
        return any(map(self._has_failed_around, first.path))

    def _holder_of(self, group: Sequence[_Site], loop: Sequence[_Site]) -> Holder | None:
        """A container of its blocks, or of results of the loop whose graphs may keep them."""
        # What the last round holds for its own work is newer than this.
        blocks = self._moment.live[group[0].index]
        late = blocks[(len(blocks) - 1) * 4 // 5].time if blocks else 0
        own, of_loop = ({each.index for each in sites} for sites in (group, loop))

        def has(holder: Holder, sites: set[int], until: int) -> bool:
            its = filter(None, map(self._held.get, holder.addresses))
            return any(block.site in sites and block.time <= until for block in its)

        holders = sorted(self._survey.holders, key=lambda each: (-each.items, -each.uses))
        rounds = min(each.mallocs for each in loop)
        found = (
            *(each for each in holders if each.items and has(each, own, late)),
            *(each for each in holders if each.has_graphs and has(each, of_loop, late)),
            *(each for each in holders if 2 * each.uses >= rounds and len(group) > 1),
        )
        return found[0] if found else None


def _steps(loop: Sequence[_Site], line: list[Frame], holder: Holder | None) -> int | None:
    """A site in a model can allocate once for each layer, so it gives only a bound."""
    own = [each for each in loop if each.path[: len(line)] == line]
    bound = min(each.mallocs for each in own)
    for sites in (own, loop):
        if counts := [each.mallocs for each in sites if _framework_at(each.path) == len(each.path)]:
            usual = min(counts) if sites is own else statistics.mode(counts)
            return min(bound, usual, holder.items if holder and holder.items else bound)
    return min(bound, holder.items) if holder and holder.items else None


def _common(paths: list[list[Frame]]) -> list[Frame]:
    first = min(paths, key=len, default=[])
    apart = (at for at, frame in enumerate(first) if any(each[at] != frame for each in paths))
    return first[: next(apart, len(first))]


def _framework_at(path: Sequence[Frame]) -> int:
    return next((at for at, each in enumerate(path) if _goes_through(each.file)), len(path))


@functools.lru_cache(4096)
def _goes_through(file: str) -> bool:
    return bool(_ONCE_THROUGH.search(file))


def _is_kept_outside(holder: Holder | None, body: Sequence[Frame], at: int) -> bool:
    """A loop of one line that calls the model looks like its layers, but for what holds it."""
    calls_model = any(each.function == _CALLS_MODEL for each in body[at : at + 2])
    inside = {each.function for each in body[at:]}
    return bool(holder and holder.items and calls_model and holder.function not in inside)
