"""The program runs, and has long given its GPUs nothing to do."""

from hostcall.diagnosis import stalls
from hostcall.diagnosis.finding import Finding
from hostcall.facts.run import Run


def rule(run: Run) -> Finding | None:
    idle = [job for job in stalls.stalled_jobs(run) if not job.stuck]
    return stalls.of_alike(run, idle) if idle else None
