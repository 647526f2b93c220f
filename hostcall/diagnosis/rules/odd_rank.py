"""The run stands still, and some of its ranks are not where the others are."""

from collections.abc import Sequence

from hostcall.diagnosis import stalls
from hostcall.diagnosis.finding import Finding, place_in
from hostcall.facts.progress import Stream
from hostcall.facts.run import JobFacts, Run
from hostcall.facts.stacks import users_frame
from hostcall.wording.kernel_names import short_name


def rule(run: Run) -> Finding | None:
    odd, others = _odd_ones(_one_for_each_rank(run)) if stalls.stalled_jobs(run) else ([], [])
    if not odd:
        return None
    finding = stalls.of_stall(run, odd[0], _verdict(run, odd, others))
    if waiting := others[0].stuck:
        finding.places += place_in(waiting.stack, "the others wait at", others[0])
    states = [f"{run.name_of(job)}: {stalls.state_of(job)}" for job in (*odd[:4], others[0])]
    finding.evidence[:0] = states
    return finding


def _verdict(run: Run, odd: Sequence[JobFacts], others: Sequence[JobFacts]) -> str:
    who, rest, state = run.name_of(*odd), run.name_of(*others), stalls.state_of(odd[0])
    waiting = others[0].stuck
    if not waiting or not stalls.is_collective(waiting):
        return f"{who} differ{'s' * (len(odd) == 1)} from {rest}: {state}"
    what = f"{short_name(waiting.kernel)}, in which {rest} wait{'s' * (len(others) == 1)}"
    if all(job.idle_after for job in odd):
        return f"{who} never launched the {what}"
    return f"{who} did not come to the {what}: {state}"


def _one_for_each_rank(run: Run) -> list[JobFacts]:
    """A rank has several jobs after a reset, or with several GPUs. Jobs with no rank need not be
    alike, and are not compared."""
    by_interest = sorted(run.jobs, key=lambda job: bool(job.stuck))
    chosen = {job.rank: job for job in by_interest if job.rank is not None and job.streams}
    return [chosen[rank] for rank in sorted(chosen)]


def _odd_ones(jobs: Sequence[JobFacts]) -> tuple[list[JobFacts], list[JobFacts]]:
    """The jobs that differ from the others, and those others. Nothing if there is no telling."""
    for likeness in (
        lambda job: _place(job.stuck),
        lambda job: _place(job.idle_after),
        lambda job: job.idle_after and job.idle_after.launch_number,
    ):
        groups: dict[object, list[JobFacts]] = {}
        for job in jobs:
            groups.setdefault(likeness(job), []).append(job)
        if len(groups) < 2:
            continue
        most, second, *_ = sorted(groups.values(), key=_weight, reverse=True)
        if _weight(most) == _weight(second):
            break
        odd = [job for group in groups.values() if group is not most for job in group]
        return [job for job in odd if not stalls.is_collective(job.stuck)] or odd, most
    return [], []


def _place(stream: Stream | None) -> object:
    return stream and (stream.kernel, users_frame(stream.stack))


def _weight(group: Sequence[JobFacts]) -> tuple[bool, int, bool]:
    """Those in a collective wait for the rest, and so do those with nothing to do."""
    return stalls.is_collective(group[0].stuck), len(group), not group[0].stuck
