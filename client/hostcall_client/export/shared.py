"""What the trace and the page both say of a job."""

import time

from hostcall.diagnosis import coverage
from hostcall.facts.run import JobFacts


def end_of(job: JobFacts) -> float:
    """Now, for one that runs."""
    return job.info.ended or time.time()


def caveats(job: JobFacts) -> list[str]:
    """Why the job's silence may not mean that all is well."""
    cases = (
        (not coverage.were_watched([job.info]), "nothing in it was instrumented"),
        (job.is_running, "it was still running"),
        (job.info.state == "lost", "it did not end cleanly"),
    )
    return [text for holds, text in cases if holds] + coverage.missing_records(job)


def shortened(text: str, most: int) -> str:
    return text if len(text) <= most else f"{text[:most]}[cut]"
