"""Nothing wrong is on record, but the record is not whole."""

from hostcall.diagnosis import coverage
from hostcall.diagnosis.finding import Finding
from hostcall.facts.run import Run


def rule(run: Run) -> Finding | None:
    if not (job := next(filter(coverage.missing_records, run.jobs), None)):
        return None
    advice = "`hostcall status` shows whether the store is full or damaged"
    if job.info.dropped and not job.info.problems:
        advice = f"print less, or give printf more room with --ring-bytes; {advice}"
    return Finding(
        kind="incomplete",
        verdict="no error is on record, but records are missing",
        next=advice,
        job=job,
    )
