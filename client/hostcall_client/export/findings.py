"""What the trace and the page both say of a job."""

from __future__ import annotations

import time
from dataclasses import dataclass

from hostcall.facts import reports
from hostcall.wire.queries import control
from hostcall_client.checks import were_watched
from hostcall_client.daemons import Daemons
from hostcall_client.diagnosis.answer import caveats_of
from hostcall_client.memory import host_errors, host_rows


@dataclass
class Findings:
    """A job's errors, memory over time and time marks, as the daemon has them now."""

    job: reports.JobInfo
    errors: list[reports.ErrorGroup]
    histories: list[reports.HeapHistory]
    marks: list[reports.Moment]
    end: float  # now, for one that runs

    @classmethod
    def of(cls, daemons: Daemons, job: reports.JobInfo) -> Findings:
        errors = daemons.rows(job.host, control.GetErrors(job=job.id), reports.ErrorGroup)
        histories = daemons.rows(job.host, control.GetHistory(job=job.id), reports.HeapHistory)
        errors = reports.earliest_first(errors + host_errors(daemons, [job]))
        histories += host_rows(
            daemons, job, control.GetHostHistory(job=job.id), reports.HeapHistory
        )
        marks = daemons.rows(job.host, control.GetMarks(job=job.id), reports.Moment)
        # Asked again, since it is by reading the logs that the daemon finds damage.
        job = daemons.anew(job)
        return cls(job, errors, histories, marks, job.ended or time.time())

    def caveats(self) -> list[str]:
        """Why the job's silence may not mean that all is well."""
        job = self.job
        cases = (
            (not were_watched([job]), "nothing in it was instrumented"),
            (job.state == "running", "it was still running"),
            (job.state == "lost", "it was not seen to detach"),
        )
        return [text for holds, text in cases if holds] + caveats_of(job)


def shortened(text: str, most: int) -> str:
    return text if len(text) <= most else f"{text[:most]}[cut]"
