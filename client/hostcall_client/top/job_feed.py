"""One daemon's jobs. Each daemon has a feed, so one that is away does not delay the others."""

import collections
import time
from dataclasses import dataclass

from hostcall.errors import HostcallError
from hostcall.facts.jobs import Activity, JobInfo
from hostcall.wire.queries import control
from hostcall.wording.text import one_line
from hostcall_client.daemons import Daemons
from hostcall_client.top.feed import Feed, Key, key

_RATE_SECONDS = 3.0
_SILENCE_SECONDS = 3.0
_LISTING_SHARE = 0.05  # of the time, since a list of 10,000 jobs is work for both sides


@dataclass(frozen=True, slots=True)
class JobRow:
    """A job, with the figures that the table shows beside it."""

    info: JobInfo
    rate: float | None = None  # lines a second
    activity: Activity | None = None  # only asked of jobs that are on the screen

    def order(self) -> tuple[bool, float]:
        return self.info.state != "running", -self.info.started


class JobFeed(Feed[frozenset[Key], list[JobRow]]):
    """Lists one daemon's jobs, with more figures for those that are on the screen."""

    def __init__(self, place: str | None, all_users: bool) -> None:
        daemons = Daemons(connect=[place] if place else [], all_users=all_users)
        super().__init__(daemons, frozenset())
        self._name = f"The daemon at {daemons.only_connection().place}" if place else "The daemon"
        self._rows: dict[Key, JobRow] = {}
        self._counts: dict[Key, collections.deque[tuple[float, int]]] = {}
        self._list_at = 0.0
        self._heard = time.monotonic()
        self._asking = False

    def warning(self) -> str | None:
        """Says so if the daemon has failed, or is silent: a connection waits before it fails."""
        silence = time.monotonic() - self._heard
        if not self.trouble and not (self._asking and silence > _SILENCE_SECONDS):
            return None
        if self.latest is None:
            return one_line(self.trouble or f"{self._name} has not answered yet.")
        away = f"{self._name} is away. Its figures are {silence:.0f} s old."
        return one_line(f"{away} ({self.trouble})" if self.trouble else away)

    def _ask(self, wanted: frozenset[Key]) -> None:
        if not self.trouble:
            self._heard = time.monotonic()
        self._asking = True
        if time.monotonic() >= self._list_at:
            self._list_all()
        else:
            self._list_running()
        for shown in wanted & self._rows.keys():
            self._add_activity(self._rows[shown])
        self.latest = [*self._rows.values()]
        self._heard = time.monotonic()
        self._asking = False

    def _list_all(self) -> None:
        began = time.monotonic()
        jobs = self._daemons.find(control.Find(all_users=self._daemons.all_users))
        now = time.monotonic()
        self._rows = {key(job): self._row(job, now) for job in jobs}
        self._list_at = now + min((now - began) / _LISTING_SHARE, 10.0)

    def _list_running(self) -> None:
        for was in [row.info for row in self._rows.values() if row.info.state == "running"]:
            request = control.Find(job=was.id, all_users=self._daemons.all_users, missing_ok=True)
            for job in self._daemons.rows(was.host, request, JobInfo):
                self._rows[key(job)] = self._row(job, time.monotonic())
            self._heard = time.monotonic()

    def _row(self, job: JobInfo, now: float) -> JobRow:
        old = self._rows.get(key(job))
        if job.state != "running":
            self._counts.pop(key(job), None)
            return old if old and old.info == job else JobRow(job)
        counts = self._counts.setdefault(key(job), collections.deque())
        counts.append((now, job.lines))
        while len(counts) > 2 and now - counts[1][0] >= _RATE_SECONDS:
            counts.popleft()
        then, lines = counts[0]
        rate = max(job.lines - lines, 0) / (now - then) if now - then > 0.25 else None
        return JobRow(job, rate, old.activity if old else None)

    def _add_activity(self, row: JobRow) -> None:
        job = row.info
        if row.activity and job.state != "running":
            return
        try:
            [activity] = self._daemons.rows(job.host, control.GetActivity(job=job.id), Activity)
        except HostcallError:
            self._list_at = 0.0  # which tells a job that was removed from a daemon that has gone
            return
        self._rows[key(job)] = JobRow(job, row.rate, activity)
        self._heard = time.monotonic()
