"""Nothing has failed, but a line or a pool holds more and more."""

import shlex

from hostcall.diagnosis import coverage
from hostcall.diagnosis.finding import Finding, place_in
from hostcall.facts.run import Run
from hostcall.facts.stacks import origin
from hostcall.wording.text import size


def rule(run: Run) -> Finding | None:
    memory = coverage.Coverage(run)
    if not (rows := [row for row in memory.growing() if row.owner != "library"]):
        return None
    first = min(rows, key=lambda row: row.owner != "user")
    job = run.job_of(first)
    what = f"memory from {origin(first.stack)}" if first.stack else f"{first.name}'s pool"
    what += f", now {size(first.growing_bytes)}," if first.growing_bytes else ""
    advice = f"`hostcall leaks {shlex.quote(run.name)}` has each line, with its trend"
    if not first.stack and memory.could_track(first.name):
        advice = "run it again with no --memory flag, for the line that grows"
    return Finding(
        kind="leak",
        verdict=f"no kernel failed or hung, but {what} keeps growing",
        next=advice,
        job=job,
        stack=first.stack,
        places=place_in(first.stack, "allocated at", job),
        evidence=[*memory.others(["heap"])],
    )
