"""An allocation of the host's has found no room."""

from __future__ import annotations

import shlex
from collections.abc import Sequence

from hostcall.diagnosis import coverage, failures
from hostcall.diagnosis.finding import Evidence, Finding, place_in
from hostcall.facts.failures import FailedAllocation
from hostcall.facts.memory import Holding
from hostcall.facts.run import Run
from hostcall.facts.stacks import called_within
from hostcall.wording.text import size

_SHOWN_LINES = 4


def rule(run: Run) -> Finding | None:
    if not isinstance(failure := run.failure, FailedAllocation):
        return None
    growing = next((row for row in failure.held if row.trend == "growing" and row.stack), None)
    finding = failures.of_call(run, failure, "asked for at", _advice(run, failure, growing))
    finding.evidence += _holders(failure.held)
    if growing:
        finding.places += place_in(growing.stack, "what grows is from", run.job_of(failure))
        if called := called_within(growing.stack):
            finding.evidence.append(f"most of what grows is made by {called}")
    return finding


def _holders(held: Sequence[Holding]) -> list[Evidence]:
    lines = [row for row in held if row.owner == "user"]
    shown = sorted(lines, key=lambda row: (row.trend != "growing", not row.name))[:_SHOWN_LINES]
    rest = sum(row.bytes for row in lines) - sum(row.bytes for row in shown)
    others = (row for row in held if row.owner != "user" and row.bytes)
    return [*shown, *([f"{size(rest)} from other lines"] if rest else []), *others]


def _advice(run: Run, failure: FailedAllocation, growing: Holding | None) -> str:
    def held_by(owner: str) -> int:
        return sum(row.bytes for row in failure.held if row.owner == owner and row.on_card)

    if growing and growing.memory == "pool":
        return "drop the references to what that line makes: a slice or a view keeps all of it"
    if growing:
        return "free what that line makes, or drop the references that keep it"
    own = sum(map(held_by, ("user", "pool", "spare", "library")))
    if (failure.free_bytes or 0) < failure.asked_bytes < held_by("rest") - own:
        return "most of the card is held outside this program: see nvidia-smi for who has it"
    pools = (row.name for row in failure.held if row.owner == "pool" and not row.pinned)
    if any(map(coverage.Coverage(run).could_track, pools)):
        return "run it again with no --memory flag, to see who holds what in the pool"
    if (cached := held_by("spare")) > failure.asked_bytes:
        unused = f"the pool has {size(cached)} cached but unused, in pieces"
        return f"{unused}: see its settings against fragmentation"
    return f"ask for less, or hold less: `hostcall allocs {shlex.quote(run.name)}` has each line"
