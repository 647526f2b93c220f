"""All that bears on why an allocation has found no room."""

from collections.abc import Sequence

from hostcall.facts.memory import Holding
from hostcall.facts.shortage import Shortage
from hostcall.wire.layouts import allocation_table
from hostcall.wire.layouts.allocation_table import Failure
from hostcall_service.query.job_reports import MOST
from hostcall_service.query.shortage import growth, segments, steps
from hostcall_service.query.shortage.moment import Moment
from hostcall_service.store.stored_job import StoredJob

_MI = 1 << 20
_POOL_STEP_BYTES = 64 * _MI  # more than a pool asks the driver for, to make a small block
# The driver keeps memory of these kinds beyond their blocks, and that is not counted.
_UNCOUNTED = ("managed", "stream-ordered", "graph")


def of(job: StoredJob, moment: Moment, failure: Failure, held: Sequence[Holding]) -> Shortage:
    memory, contents = moment.memory, job.contents_with_notes()
    site = memory.sites[failure.site]
    is_pooled = site.kind == allocation_table.POOLED
    pool = memory.name(failure.site) if is_pooled or site.owner == allocation_table.POOL else None
    of_pool = [row for row in held if pool and row.name == pool and row.on_card]
    reserved = sum(row.bytes for row in of_pool)
    limits = contents.surveyed.limits
    limit = next(
        (n for name, gpu, n in limits if (name, gpu) == (pool, job.meta.identity.device)), None
    )
    # JAX takes its memory at the start, and asks the driver for no more.
    in_use = sum(row.bytes for row in of_pool if row.owner == "user") if pool == "JAX" else reserved
    needed = _torchs_segment(failure.size) if pool == "PyTorch" and is_pooled else failure.size
    is_limited = bool(pool) and failure.free_bytes > needed + _POOL_STEP_BYTES
    is_limited |= limit is not None and limit - in_use <= failure.free_bytes
    room = max((limit or reserved) - in_use, 0) if is_limited else failure.free_bytes
    own = sum(row.bytes for row in held if row.on_card and row.owner != "rest")
    growths = growth.growths(moment, failure, contents.surveyed)
    is_growing = any(each.line in memory.stack(failure.site) for each in growths)
    before = steps.size_before(moment, failure) if is_growing else 0
    found = Shortage(
        pool=pool,
        needed_bytes=min(needed, MOST),
        room=room,
        capacity=min((in_use if is_limited else own) + room, MOST),
        limit=limit if is_limited else None,
        is_limited=is_limited,
        is_seen_inside=not any(row.owner == "pool" for row in of_pool if row.bytes),
        has_come_here_before=max(before, steps.earlier_size(moment, failure.site)) >= failure.size,
        holds_more=steps.holds_more(moment, failure),
        newly_held_bytes=steps.newly_held(moment, failure),
        growths=growths,
        enlargements=steps.enlargements(moment, failure),
    )
    _add_segments(found, moment, sum(row.bytes for row in of_pool if row.owner == "spare"))
    if not is_limited:
        _add_others(found, job, moment, sum(row.bytes for row in held if row.owner == "rest"), own)
    return found


def _torchs_segment(size: int) -> int:
    """What torch asks the driver for, and names in its error."""
    return (
        2 * _MI if size <= _MI else 20 * _MI if size < 10 * _MI else -(-size // (2 * _MI)) * 2 * _MI
    )


def _add_segments(found: Shortage, moment: Moment, spare: int) -> None:
    every = segments.ranges(moment)
    pools = {found.pool} if found.pool else {each.pool for each in every}
    its = [each for each in every if each.pool in pools]
    ordinary = [each for each in its if not each.is_graphs]
    found.captures = segments.captures(moment, found.pool, its) if found.pool else []
    found.unused_bytes = max(
        min(spare, MOST) - sum(each.unused for each in its if each.is_graphs), 0
    )
    found.is_expandable = any(each.is_paged for each in ordinary)
    if all(map(moment.is_whole, moment.users_sites())):
        found.pinnings = segments.pinnings(moment, ordinary)
        found.largest_gap = max((gap for each in ordinary for gap in each.gaps()), default=None)


def _add_others(found: Shortage, job: StoredJob, moment: Moment, rest: int, own: int) -> None:
    """NVML can show that the `rest` of the card is the program's own after all."""
    neighbours = job.contents_with_notes().neighbours
    found.processes, found.may_list_itself = neighbours.processes, neighbours.own_bytes is None
    if neighbours.own_bytes is not None:
        found.outside_bytes = max(rest - max(neighbours.own_bytes - own, 0), 0)
    elif not any(
        moment.memory.line(i).allocator in _UNCOUNTED for i in moment.memory.users_sites()
    ):
        found.outside_bytes = rest
