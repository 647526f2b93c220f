"""The ranks have not called the same collectives, or one has left before the last."""

from collections.abc import Iterator, Sequence

from hostcall.diagnosis.finding import Finding, place_in
from hostcall.diagnosis.hangs import endings, findings, ranks, sequences, standstill
from hostcall.diagnosis.hangs.positions import Position
from hostcall.diagnosis.hangs.sequences import Parting
from hostcall.diagnosis.hangs.standstill import Standstill
from hostcall.facts.run import Run
from hostcall.facts.stalls import Collective
from hostcall.wording.text import counted, listed

_ADVICE = "make every rank call the same collectives in the same order, whatever its data is"
_MOST_SHOWN = 3


def rule(run: Run) -> Finding | None:
    found = (stood := standstill.of_run(run)) or _as_gloo_failed(run)
    every = ranks.of(found) if found else []
    waiting = [each for each in every if each.state == "collective"]
    if not (found and waiting) or any(p.state not in ("collective", "ended") for p in every):
        return None
    parting = sequences.first_parting(every)
    is_unlike = bool(parting and parting.is_habit)
    parting = None if is_unlike else parting
    counts = {each.collectives.count if each.collectives else None for each in every}
    is_in_step = not parting and len(counts) == 1 and None not in counts
    is_apart = len(ranks.grouped(every)) > 1 and not is_in_step
    if not (is_apart or (parting and parting.is_recent)):
        return None
    odd = [] if is_unlike else _odd_ones(run, every, parting)
    subjects = odd or [group[0] for group in ranks.grouped(every)] + every
    finding = findings.of(
        found, subjects, _verdict(found, every, odd, parting), "collective_mismatch", _ADVICE
    )
    finding.kind = "hang" if stood else "failed"
    if parting:
        finding.evidence[:0] = _about(found, parting)
        for call, group in parting.calls[:2] if not parting.is_recent else ():
            role = f"{findings.who(found, group)} parted at"
            finding.places += place_in(call.stack, role, group[0].job)[:1]
    return finding


def _as_gloo_failed(run: Run) -> Standstill | None:
    """gloo need not wait: it raises if a rank has left, and aborts if it is sent too much."""
    every, times = [], {}
    for job in run.jobs:
        if (ending := job.ending) and not job.is_running:
            is_within = bool(ending.gloo_failed_at or ending.collectives.is_waiting)
            every.append(Position(job, "collective" if is_within else "ended"))
            if endings.has_failed(job):
                times[every[-1]] = ending.gloo_failed_at or ending.time
    if not times or (first := min(times, key=times.__getitem__)).state != "collective":
        return None
    parting = sequences.first_parting(every)
    left = (each for each in every if not endings.has_failed(each.job))
    if (parting and parting.is_recent) or any(_count(each) < _count(first) for each in left):
        return Standstill(run, every, times[first])
    return None


def _count(position: Position) -> int:
    return position.collectives.count if position.collectives else 0


def _odd_ones(run: Run, every: Sequence[Position], parting: Parting | None) -> list[Position]:
    """By their collectives and by where they wait. If those two disagree, the recent one holds."""
    by_place = [] if ranks.missing(run) else ranks.minority(every)
    if parting:
        agrees = parting.is_recent or not by_place or {*by_place} == {*parting.odd}
        return [*parting.odd] if agrees else []
    if not all(each.collectives for each in every):
        return by_place or [each for each in every if each.state == "ended"]
    behind = [each for each in every if _count(each) == min(map(_count, every))]
    # One that waits in a collective may only have queued fewer than the others.
    has_left = all(
        p.state == "ended" or not (p.stream or (p.collectives and p.collectives.is_waiting))
        for p in behind
    )
    return by_place or (behind if has_left and len(behind) < len(every) else [])


def _verdict(
    found: Standstill, every: Sequence[Position], odd: Sequence[Position], parting: Parting | None
) -> str:
    def state(group: Sequence[Position]) -> str:
        first, who = group[0], findings.who(found, group)
        if first.state == "ended":
            return f"{who} {findings.verb(found, group, 'have')} ended"
        return (
            f"{who} {findings.verb(found, group, 'be')} in {first.kind}{findings.at(first.stack)}"
        )

    groups = sorted(ranks.grouped(every), key=lambda group: group[0] not in odd)
    states = listed([*map(state, [*groups[:-1][: _MOST_SHOWN - 1], groups[-1]])])
    who = findings.who(found, odd) if odd else ""
    if parting and odd:
        rule, others = next(side for side in parting.calls if side[1][0] not in odd)
        its = next(call for call, group in parting.calls if group[0] in odd)
        if rule is parting.usual:
            return f"{who} left out {_named(rule)}, and went on to {_named(its)}"
        return f"{who} called {_named(its)}, and {findings.who(found, others)} {_named(rule)}"
    if (
        odd
        and all(p.collectives for p in every)
        and (by := max(map(_count, every)) - _count(odd[0]))
    ):
        is_ = findings.verb(found, odd, "be")
        return f"{who} {is_} {counted(by, 'collective')} behind: {states}"
    return f"the ranks {findings.verb(found, every, 'be')} not in the same collective: {states}"


def _about(found: Standstill, parting: Parting) -> Iterator[str]:
    yield f"their collectives differ from number {parting.number:,} on"
    if parting.usual and not parting.odd:
        behind = [p for call, group in parting.calls if call is not parting.usual for p in group]
        is_, who = findings.verb(found, behind, "be"), findings.who(found, behind)
        yield f"{who} {is_} behind in calling {_named(parting.usual)}, by one call"


def _named(call: Collective) -> str:
    return f"{call.kind or 'the collective'}{findings.at(call.stack)}"
