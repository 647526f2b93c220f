"""An allocation of the host's has found no room, and none of the rules before this one says why."""

import shlex

from hostcall.diagnosis import coverage, shortages
from hostcall.diagnosis.finding import Finding
from hostcall.facts.failures import FailedAllocation
from hostcall.facts.run import Run


def rule(run: Run) -> Finding | None:
    if not isinstance(failure := run.failure, FailedAllocation):
        return None
    advice = f"`hostcall allocs {shlex.quote(run.name)}` has what each line has allocated"
    pools = (row.name for row in failure.held if row.owner == "pool" and not row.pinned)
    if any(map(coverage.Coverage(run).could_track, pools)):
        advice = "run it again with no --memory flag, to see who holds what in the pool"
    evidence = ["hostcall cannot tell which cause it is"]
    if shortage := failure.shortage:
        evidence += map(shortages.about_growth, shortage.growths[:2])
        evidence += map(shortages.about_enlargement, shortage.enlargements[:2])
    return shortages.of(run, failure, None, advice, evidence=evidence)
