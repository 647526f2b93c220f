"""A launch has not ended, or has not begun, for a long time."""

from hostcall.diagnosis import stalls
from hostcall.diagnosis.finding import Finding
from hostcall.facts.run import Run


def rule(run: Run) -> Finding | None:
    stuck = [job for job in run.jobs if job.stuck]
    return stalls.of_alike(run, stuck) if stuck else None
