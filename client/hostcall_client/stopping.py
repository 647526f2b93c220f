"""`hostcall where --stop`: ending a run's jobs, for the line that each warp stands at."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Sequence

from hostcall.errors import HostcallError
from hostcall.facts.jobs import JobInfo
from hostcall.facts.progress import StoppedWarps
from hostcall.wire.queries import control
from hostcall_client.daemons import Daemons

_LONGEST_SECONDS = 100.0  # less than a job waits to be told to end
_ENDING_SECONDS = 10.0
_POLL_SECONDS = 0.05


def stop(daemons: Daemons, jobs: Sequence[JobInfo]) -> list[StoppedWarps]:
    """Jobs that have ended give what they gave then, if anything."""

    def tell(job: JobInfo, end: bool) -> None:
        daemons.connection_to(job).one(control.Stop(job=job.id, end=end), type(None))

    def rows_of(job: JobInfo) -> list[StoppedWarps]:
        return daemons.rows(job.host, control.GetStopped(job=job.id), StoppedWarps)

    def is_running(job: JobInfo) -> bool:
        now = daemons.rows(job.host, control.Find(job=job.id), JobInfo)
        return any(each.state == "running" for each in now)

    told, refusals = [], []
    for job in jobs:
        try:
            if job.state == "running":
                tell(job, end=False)
                told.append(job)
        except HostcallError as error:  # a job of the program's own ends with its process
            refusals.append(error)
    if refusals and not told:
        raise refusals[0]
    try:
        deadline = time.monotonic() + _LONGEST_SECONDS
        for job in told:
            while not rows_of(job) and is_running(job) and time.monotonic() < deadline:
                time.sleep(_POLL_SECONDS)
    finally:
        for job in told:
            with contextlib.suppress(HostcallError):  # it has ended with another
                tell(job, end=True)
    deadline = time.monotonic() + _ENDING_SECONDS
    while any(map(is_running, told)) and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)
    return sorted((row for job in jobs for row in rows_of(job)), key=StoppedWarps.order)
