"""No kernel was seen, so nothing can be said."""

from hostcall.diagnosis import coverage
from hostcall.diagnosis.finding import Finding
from hostcall.facts.run import Run


def rule(run: Run) -> Finding | None:
    if coverage.has_seen_kernels(run):
        return None
    advice = "start the program with `hostcall run`"
    if all(job.under_run for job in run.jobs):
        advice = "if the program does use a GPU, `hostcall doctor` shows what can be watched here"
    return Finding(
        kind="unwatched", verdict="nothing is known: no kernel of it was seen", next=advice
    )
