"""What `hostcall why` answers, and the run that it is about."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal

import msgspec

from hostcall.facts.reports import JobInfo
from hostcall.facts.stacks import Frame
from hostcall.source_files.sources import Sources
from hostcall.wording.text import counted, one_line, place

Kind = Literal["error", "hang", "leak", "lost", "incomplete", "unwatched", "none"]

_MOST_NAMED = 8


class SourceLine(msgspec.Struct):
    """A line of the user's, with its text if the file could be read."""

    role: str  # such as "launched at"
    file: str
    line: int | None
    text: str | None


class Diagnosis(msgspec.Struct, kw_only=True):
    """What went wrong first in a run. `str` gives it as a screen for people."""

    verdict: str
    kind: Kind
    job: str | None = None  # the one to blame
    rank: int | None = None
    host: str | None = None
    kernel: str | None = None
    launch_number: int | None = None
    stack: list[Frame] = []  # the host's
    source: list[SourceLine] = []
    evidence: list[str] = []
    next: str = ""  # what to try

    def __str__(self) -> str:
        lines = [self.verdict]
        for each in self.source:
            lines.append(f"{each.role} {place(each.file, each.line)}")
            lines += [f"    {each.text}"] if each.text else []
        lines += (f"- {fact}" for fact in self.evidence)
        return "\n".join(map(one_line, [*lines, f"next: {self.next}"]))


class Run:
    """The jobs that a diagnosis is about."""

    def __init__(self, jobs: Sequence[JobInfo], sources: Sources | None = None) -> None:
        self.jobs = jobs
        self.name = jobs[0].name
        self._sources = sources

    def job_of(self, host: str | None, id: str) -> JobInfo:
        return next(job for job in self.jobs if (job.host, job.id) == (host, id))

    def subject(self, *jobs: JobInfo) -> str:
        """Such as `rank 2`, or `ranks 0, 1 and 3`."""
        ranks = sorted({job.rank for job in jobs if job.rank is not None})
        if len(self.jobs) > 1 and not ranks and all("test" in job.labels for job in jobs):
            return listed("test", [*dict.fromkeys(job.labels["test"] for job in jobs)])
        if any(job.rank is None for job in jobs):
            return "the job" if len(self.jobs) == 1 else listed("job", [job.id for job in jobs])
        return listed("rank", [*map(str, ranks)])

    def answer(self, kind: Kind, verdict: str, job: JobInfo | None) -> Diagnosis:
        found = Diagnosis(kind=kind, verdict=verdict)
        if job:
            found.job, found.rank, found.host = job.id, job.rank, job.host
        return found

    def quote(
        self, job: JobInfo, role: str, file: str | None, line: int | None
    ) -> list[SourceLine]:
        if not file:
            return []
        text = self._sources.around(job, file, line).lines.get(line or 0) if self._sources else None
        return [SourceLine(role, file, line, text and text.strip()[:200])]


def listed(noun: str, names: Sequence[str]) -> str:
    if len(names) == 1:
        return f"{noun} {names[0]}"
    if len(names) > _MOST_NAMED:
        return f"{noun}s {', '.join(names[:3])} and {len(names) - 3:,} more"
    return f"{noun}s {', '.join(names[:-1])} and {names[-1]}"


def caveats_of(job: JobInfo) -> list[str]:
    """Which of the job's records are missing."""
    dropped = counted(job.dropped, "printf call")
    cases = (
        (not job.errors_complete, "some of its errors may be missing"),
        (not job.heap_complete, "heap records are missing, so its heap figures are not exact"),
        (job.dropped, f"it lost {'' if job.dropped_exact else 'at least '}{dropped}"),
        (not job.dropped and not job.dropped_exact, "some of its output may be missing"),
        (job.evicted, f"the store has evicted {counted(job.evicted, 'printf call')} of it"),
    )
    return [text for holds, text in cases if holds] + job.problems
