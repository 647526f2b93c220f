"""The memory, the errors and the last launches of the chosen job."""

from __future__ import annotations

import time
from dataclasses import dataclass

from hostcall.facts.reports import (
    Allocs,
    ErrorGroup,
    HeapHistory,
    Holding,
    JobInfo,
    Launch,
    earliest_first,
)
from hostcall.facts.stacks import users_frame
from hostcall.wire.queries import control
from hostcall_client.diagnosis.standing import Standing
from hostcall_client.memory import Coverage, host_errors, host_rows
from hostcall_client.top import plot
from hostcall_client.top.feed import Feed

_LAUNCHES = 20


@dataclass(frozen=True)
class Detail:
    """What the panes of memory, the errors and the launches show of one job."""

    job: JobInfo
    errors: list[ErrorGroup]  # first fault first
    launches: list[Launch]  # oldest first
    stuck: str  # what a stream stands at, if it has for a while
    sites: list[Allocs]  # kernels and lines of the host, most live bytes first
    apart: list[Holding]  # what is not the user's
    bands: list[list[int]]  # of the plot: the first sites, and then all the others as one
    seconds: float  # that the bands cover


class DetailFeed(Feed[JobInfo | None, Detail]):
    """Asks for the chosen job's errors, memory and launches, until the job has ended."""

    def _ask(self, wanted: JobInfo | None) -> None:
        job = wanted
        if job is None or (job.state != "running" and self.latest and self.latest.job == job):
            return
        rows = self._daemons.rows
        errors = rows(job.host, control.GetErrors(job=job.id), ErrorGroup)
        errors = earliest_first(errors + host_errors(self._daemons, [job]))
        launches = self._daemons.last_launches(job, _LAUNCHES)
        standing = Standing(job, self._daemons.streams(job) if launches and not errors else [], [])
        stuck = standing.text() if standing.stuck else ""
        sites = rows(job.host, control.GetAllocs(job=job.id), Allocs)
        sites += host_rows(self._daemons, job, control.GetHostAllocs(job=job.id), Allocs)
        sites.sort(key=Allocs.order)
        histories = rows(job.host, control.GetHistory(job=job.id), HeapHistory)
        histories += host_rows(self._daemons, job, control.GetHostHistory(job=job.id), HeapHistory)
        apart = Coverage.of(self._daemons, [job]).apart()

        times = [point[0] for history in histories for point in history.points]
        end = max([job.ended or time.time(), *times])
        start = min(times, default=end)
        places = {_site(row): place for place, row in enumerate(sites)}
        bands = [[0] * plot.STEPS for _ in plot.COLOURS]
        for history in histories:
            band = bands[min(places.get(_site(history), len(bands)), len(bands) - 1)]
            for step, held in enumerate(plot.resample(history.points, start, end)):
                band[step] += held
        self.latest = Detail(job, errors, launches, stuck, sites, apart, bands, end - start)


def _site(row: Allocs | HeapHistory) -> object:
    return row.kernel, row.allocator, users_frame(row.stack)
