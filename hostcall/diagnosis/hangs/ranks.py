"""Which of a standstill's ranks hold up the others."""

from collections.abc import Iterable, Sequence

from hostcall.diagnosis.hangs import endings, sequences, standstill
from hostcall.diagnosis.hangs.positions import Position
from hostcall.diagnosis.hangs.standstill import Standstill
from hostcall.facts.run import Run

# A rank has several jobs after a restart, with several GPUs, or if its workers use CUDA.
_BY_INTEREST = ("ended", "unknown", "host", "computing", "moving", "kernel", "collective")


def of(found: Standstill) -> list[Position]:
    """One position for each rank. A job with no rank is among them if it has collectives."""
    chosen: dict[tuple[int, str], Position] = {}
    for each in sorted(found.positions, key=_interest):
        if each.job.rank is not None:
            chosen[each.job.rank, ""] = each
        elif each.state == "collective" or (each.collectives and each.collectives.count):
            chosen[-1, f"{each.job.host} {each.job.job}"] = each
    return [chosen[key] for key in sorted(chosen)]


def holding_up(found: Standstill) -> tuple[list[Position], list[Position]]:
    """The ranks that others wait for, and those others. Nothing if there is no telling."""
    ranks = of(found)
    if not (waiting := [each for each in ranks if each.state == "collective"]):
        return _with_no_collective(ranks)
    rest = [each for each in ranks if each.state != "collective"]
    if not any(each.stream for each in waiting) and any(each.state == "unknown" for each in rest):
        return [], []  # that one may wait on its host just as they do
    failed = [each for each in rest if each.state == "ended" and endings.has_failed(each.job)]
    if failed and (parting := sequences.first_parting(ranks)) and parting.is_recent and parting.odd:
        return [], []  # gloo aborts whichever rank notices that
    first = sorted(failed, key=lambda each: endings.time_of(each.job) or 0)[:1]
    # Those that move or have finished may be of another process group.
    still = (
        [p for p in rest if p.state in states] for states in (["kernel"], ["host", "computing"])
    )
    late = first or next(filter(None, still), rest)
    return (late, waiting) if late else ([], [])


def held_up(run: Run) -> tuple[Standstill, list[Position], list[Position]] | None:
    """The run's standstill, with what `holding_up` gives."""
    return (found, *holding_up(found)) if (found := standstill.of_run(run)) else None


def grouped(positions: Iterable[Position]) -> list[list[Position]]:
    """Those that are alike, the smallest group first."""
    groups: dict[object, list[Position]] = {}
    for each in positions:
        groups.setdefault(each.place, []).append(each)
    return sorted(groups.values(), key=len)


def minority(ranks: Sequence[Position]) -> list[Position]:
    """All but the largest group, if one is the largest."""
    *smaller, largest = grouped(ranks) or [[]]
    is_clear = bool(smaller) and len(smaller[-1]) < len(largest)
    return [each for group in smaller for each in group] if is_clear else []


def missing(run: Run) -> list[int]:
    """The ranks that have no job. A rank can be any number, so it gives only the first."""
    ranks = {job.rank for job in run.jobs if job.rank is not None}
    size = max((job.stalls.world_size or 0 for job in run.jobs if job.stalls), default=0)
    expected = (
        range(size) if size and ranks else range(min(ranks, default=0), max(ranks, default=0))
    )
    return [rank for rank in expected[:100_000] if rank not in ranks]


def _interest(position: Position) -> tuple[int, bool]:
    return _BY_INTEREST.index(position.state), not (position.thread and position.thread.is_worker)


def _with_no_collective(ranks: Sequence[Position]) -> tuple[list[Position], list[Position]]:
    """Ranks can wait for each other by other means, such as a file or a kernel of their own."""
    alive = [each for each in ranks if each.state != "ended"]
    in_kernels = [each for each in alive if each.state == "kernel"]
    odd = minority(alive) if 2 * len(in_kernels) > len(alive) or not in_kernels else in_kernels
    return (odd, [each for each in alive if each not in odd]) if odd else ([], [])
