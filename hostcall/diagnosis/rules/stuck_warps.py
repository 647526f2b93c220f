"""Warps have long been at one marker or in one call, in a job whose launches are not recorded."""

import shlex

from hostcall.diagnosis.finding import Finding, Place
from hostcall.diagnosis.hangs.findings import about_warps
from hostcall.facts.run import Run
from hostcall.facts.stalls import STUCK_SECONDS
from hostcall.wording.kernel_names import short_name
from hostcall.wording.text import counted, duration


def rule(run: Run) -> Finding | None:
    for job in run.jobs:
        old = [warps for warps in job.warps if warps.age >= STUCK_SECONDS]
        if old and not job.streams:
            warps = old[0]
            who = f"{counted(warps.count, 'warp')} of {short_name(warps.kernel)}"
            who += f" in {run.name_of(job)}" * (len(run.jobs) > 1)
            return Finding(
                kind="hang",
                cause="kernel_stuck",
                verdict=f"{who} stood at {warps.label} for {duration(warps.age)}",
                next=f"`hostcall where {shlex.quote(run.name)}` shows all its warps",
                job=job,
                kernel=warps.kernel,
                places=[Place("marked at", job, warps.file, warps.line)] if warps.file else [],
                evidence=[*about_warps(job)],
            )
    return None
