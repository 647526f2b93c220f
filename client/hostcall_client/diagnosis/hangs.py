"""The diagnosis of a run that stands still."""

from __future__ import annotations

import itertools
import shlex
from collections.abc import Sequence

from hostcall.facts import reports
from hostcall.facts.stacks import origin
from hostcall.views.cells import duration
from hostcall.wording.kernel_names import short_name
from hostcall.wording.text import counted, place
from hostcall_client.diagnosis.answer import Diagnosis, Run, listed
from hostcall_client.diagnosis.standing import STUCK_SECONDS, Standing, is_collective, odd_ones


def diagnose(run: Run, standings: Sequence[Standing]) -> Diagnosis | None:
    stuck = [each for each in standings if each.stuck]
    watched = [each for each in standings if each.streams and each.job.state == "running"]
    is_quiet = bool(watched) and all(each.quiet_seconds >= STUCK_SECONDS for each in watched)
    if not stuck and not is_quiet:
        return _by_markers(run, standings)
    odd, others = odd_ones(_one_for_each_rank(standings))
    blamed = odd[0] if odd else (stuck or watched)[0]
    verdict = ranks_verdict(run, odd, others) or _verdict(run, blamed, stuck or watched)
    found = run.answer("hang", verdict, blamed.job if odd or len(stuck or watched) == 1 else None)

    row = blamed.stuck or blamed.streams[0]
    found.kernel, found.launch_number, found.stack = row.kernel, row.launch_number, row.stack
    role = "launched at" if blamed.stuck else "its last launch was at"
    found.source = run.quote(blamed.job, role, row.file, row.line)
    if others and (waiting := others[0].stuck):
        found.source += run.quote(others[0].job, "the others wait at", waiting.file, waiting.line)
    shown = [*odd[:4], *others[:1]] if odd else []
    found.evidence = [f"{run.subject(each.job)}: {each.text()}" for each in shown]
    found.evidence += _about_launch(row) + _about_warps(blamed.markers) + _missing_ranks(run)
    found.next = _advice(run, blamed)
    return found


def ranks_verdict(run: Run, odd: Sequence[Standing], others: Sequence[Standing]) -> str | None:
    if not odd:
        return None
    who, rest = (run.subject(*(each.job for each in group)) for group in (odd, others))
    waiting = others[0].stuck
    if not waiting or not is_collective(waiting):
        return f"{who} differ{'s' * (len(odd) == 1)} from {rest}: {odd[0].text()}"
    what = f"{short_name(waiting.kernel)}, in which {rest} wait{'s' * (len(others) == 1)}"
    if all(each.idle_after for each in odd):
        return f"{who} never launched the {what}"
    return f"{who} did not come to the {what}: {odd[0].text()}"


def _one_for_each_rank(standings: Sequence[Standing]) -> list[Standing]:
    """A rank has several jobs after a reset, or with several GPUs. Jobs with no rank need not be
    alike, and are not compared."""
    chosen = {}
    ranked = (each for each in standings if each.job.rank is not None and each.streams)
    for each in sorted(ranked, key=lambda each: (bool(each.stuck), each.job.started)):
        chosen[each.job.rank] = each
    return [chosen[rank] for rank in sorted(chosen, key=lambda rank: rank or 0)]


def compared(run: Run, standings: Sequence[Standing]) -> str | None:
    """For `where`: the rank that differs, if the run stands still."""
    found = diagnose(run, standings)
    return found.verdict if found and odd_ones(_one_for_each_rank(standings))[0] else None


def _verdict(run: Run, blamed: Standing, alike: Sequence[Standing]) -> str:
    if len(run.jobs) == 1:
        return blamed.text().replace("its GPU", "the GPU", 1)
    if len(alike) == 1:
        return f"{run.subject(blamed.job)}: {blamed.text()}"
    everyone = run.subject(*(each.job for each in alike))
    example = f"In {run.subject(blamed.job)}, {blamed.text()}"
    return f"{everyone} stand still, and none stands out. {example}"


def _by_markers(run: Run, standings: Sequence[Standing]) -> Diagnosis | None:
    """For jobs whose launches are not recorded."""
    for each in standings:
        if not each.streams and (old := [row for row in each.markers if row.age >= STUCK_SECONDS]):
            row = old[0]
            verdict = (
                f"{counted(row.warps, 'warp')} of {short_name(row.kernel)} in "
                f"{run.subject(each.job)} stood at {row.marker} for {duration(row.age)}"
            )
            found = run.answer("hang", verdict, each.job)
            found.kernel = row.kernel
            found.source = run.quote(each.job, "marked at", row.file, row.line)
            found.evidence = _about_warps(each.markers)
            found.next = f"`hostcall where {shlex.quote(run.name)}` shows all its warps"
            return found
    return None


def _about_launch(row: reports.Marker) -> list[str]:
    facts = [f"it may be {each}, from {origin(each.stack)}" for each in row.candidates[:8]]
    if row.queued:
        facts.append(f"queued behind it: {row.queued:,} (next: {short_name(row.next_kernel)})")
    return facts


def _about_warps(markers: Sequence[reports.Marker]) -> list[str]:
    return [
        f"{counted(row.warps, 'warp')} at {row.marker}, {place(row.file, row.line)}"
        for row in markers[:3]
    ]


def _missing_ranks(run: Run) -> list[str]:
    ranks = sorted({job.rank for job in run.jobs if job.rank is not None})
    gaps = [
        str(low + 1) if high == low + 2 else f"{low + 1} to {high - 1}"
        for low, high in itertools.pairwise(ranks)
        if high > low + 1
    ]
    why = "it has launched nothing, or is on a daemon that was not asked"
    return [f"there is no job of {listed('rank', gaps)}: {why}"] if gaps else []


def _advice(run: Run, blamed: Standing) -> str:
    job, row = blamed.job, blamed.stuck
    if row and row.state != "queued" and not is_collective(row):
        stop = f"`hostcall where {shlex.quote(run.name)} --stop`"
        return f"under `hostcall run --exact`, {stop} shows the line that each warp stands at"
    if job.state != "running":
        return "see in that process's own output why it went no further"
    if is_collective(row):
        return (
            "see that the ranks call the same collectives in the same order, with NCCL_DEBUG=INFO"
        )
    return f"the host is what does not go on: see where, with `py-spy dump -p {job.pid}` or gdb"
