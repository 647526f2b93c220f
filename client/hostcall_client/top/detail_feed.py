"""The heap, the errors and the last launches of the chosen job."""

from __future__ import annotations

import time
from dataclasses import dataclass

from hostcall.wire import control
from hostcall.wire.reports import Allocs, ErrorGroup, HeapHistory, JobInfo, Launch, earliest_first
from hostcall_client.diagnosis.standing import Standing
from hostcall_client.top import plot
from hostcall_client.top.feed import Feed

_LAUNCHES = 20


@dataclass(frozen=True)
class Detail:
    """What the panes of the heap, the errors and the launches show of one job."""

    job: JobInfo
    errors: list[ErrorGroup]  # first fault first
    launches: list[Launch]  # oldest first
    stuck: str  # what a stream stands at, if it has for a while
    kernels: list[Allocs]  # most live bytes first
    bands: list[list[int]]  # of the plot: the first kernels, and then all the others as one
    seconds: float  # that the bands cover


class DetailFeed(Feed[JobInfo | None, Detail]):
    """Asks for the chosen job's errors, heap and launches, until the job has ended."""

    def _ask(self, wanted: JobInfo | None) -> None:
        job = wanted
        if job is None or (job.state != "running" and self.latest and self.latest.job == job):
            return
        rows = self._daemons.rows
        errors = earliest_first(rows(job.host, control.GetErrors(job=job.id), ErrorGroup))
        launches = self._daemons.last_launches(job, _LAUNCHES)
        standing = Standing(job, self._daemons.streams(job) if launches and not errors else [], [])
        stuck = standing.text() if standing.stuck else ""
        kernels = rows(job.host, control.GetAllocs(job=job.id), Allocs)
        kernels.sort(key=Allocs.order)
        histories = rows(job.host, control.GetHistory(job=job.id), HeapHistory)

        times = [point[0] for history in histories for point in history.points]
        end = max([job.ended or time.time(), *times])
        start = min(times, default=end)
        places = {row.kernel: place for place, row in enumerate(kernels)}
        bands = [[0] * plot.STEPS for _ in plot.COLOURS]
        for history in histories:
            band = bands[min(places.get(history.kernel, len(bands)), len(bands) - 1)]
            for step, held in enumerate(plot.resample(history.points, start, end)):
                band[step] += held
        self.latest = Detail(job, errors, launches, stuck, kernels, bands, end - start)
