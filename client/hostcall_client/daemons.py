"""The daemons that a client asks: this machine's, or several others as if they were one."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from typing import TypeVar

import msgspec

from hostcall.errors import HostcallError
from hostcall.facts import reports
from hostcall.source_files.sources import Sources
from hostcall.wire.homes import home as homes
from hostcall.wire.queries import control, remote
from hostcall.wire.queries.connection import Connection, OldDaemon
from hostcall.wording.text import as_stored

R = TypeVar("R", bound=reports.Row)

_CONNECT_SECONDS = 10.0


class Daemons:
    """Sends requests to one daemon or several, and notes on each row which daemon gave it.

    `Client` is its public face, and explains the arguments. The package's own code uses this
    class for the requests that `Client` does not offer.
    """

    def __init__(
        self,
        home: str | os.PathLike[str] | None = None,
        *,
        all_users: bool = False,
        timeout: float = 60.0,
        connect: Sequence[str] = (),
        on_error: Callable[[HostcallError], None] | None = None,
    ) -> None:
        if isinstance(connect, str):
            raise TypeError("connect must be a sequence of strings")
        if home and connect:
            raise ValueError("give a home or daemons to connect to, not both")
        places: dict[str | None, homes.Home | remote.Remote] = {}
        for given in connect:
            place = _place(given)
            places[str(place)] = place
        self._connections = {
            host: Connection(place, min(timeout, _CONNECT_SECONDS), timeout)
            for host, place in (places or {None: homes.find(home)}).items()
        }
        self.all_users = all_users
        self._on_error = on_error
        self._failed: set[str | None] = set()

    @property
    def several(self) -> bool:
        return len(self._connections) > 1

    def only_connection(self) -> Connection:
        if self.several:
            raise ValueError("that is a question for one daemon at a time")
        return next(iter(self._connections.values()))

    def connection_to(self, job: reports.Row) -> Connection:
        return self._connections[job.host]

    def find(self, request: control.Find) -> list[reports.JobInfo]:
        """Newest first. A name means the newest run of that name on each daemon."""
        self._failed.clear()
        if not self.several:
            return self.rows(next(iter(self._connections)), request, reports.JobInfo)
        from concurrent.futures import ThreadPoolExecutor  # it would slow each command's start

        lenient = msgspec.structs.replace(request, missing_ok=True)
        with ThreadPoolExecutor(64) as pool:  # so that those that are down cost one wait together
            asked = {
                h: pool.submit(self.rows, h, lenient, reports.JobInfo) for h in self._connections
            }
        jobs = []
        for host, answer in asked.items():
            try:
                jobs += answer.result()
            except HostcallError as error:
                self.fail(host, error)
        narrowed = request.rank is not None or request.device is not None
        if not jobs and not narrowed and (request.job is not None or request.newest):
            raise HostcallError(control.no_such_job(request.job))
        return sorted(jobs, key=lambda job: -job.started)

    def named_or_newest(
        self, job: str | None, rank: int | None, device: int | None
    ) -> list[reports.JobInfo]:
        """The jobs that an id or name means, or else those of the newest run. Oldest first."""
        request = control.Find(
            job=as_stored(job), newest=True, rank=rank, device=device, all_users=self.all_users
        )
        if jobs := self.find(request):
            return jobs[::-1]
        chosen = [f"{k} {v}" for k, v in (("rank", rank), ("device", device)) if v is not None]
        raise HostcallError(
            f"the job has no {' and '.join(chosen)}: `hostcall ps` shows what it has"
        )

    def rows(self, host: str | None, request: control.Request, kind: type[R]) -> list[R]:
        rows = [] if host in self._failed else self._connections[host].rows(request, kind)
        for row in rows:
            row.host = host
            if isinstance(row, reports.ErrorGroup):
                for inner in (*row.held, *(parameter.block for parameter in row.parameters)):
                    inner.host = host
        return rows

    def last_launches(self, job: reports.JobInfo, count: int) -> list[reports.Launch]:
        return self._if_known(job, control.GetLaunches(job=job.id, last=count), reports.Launch)

    def streams(self, job: reports.JobInfo) -> list[reports.Marker]:
        return self._if_known(job, control.GetStreams(job=job.id), reports.Marker)

    def sources(self) -> Sources:
        return Sources(
            lambda job: self.rows(job.host, control.GetSourceTimes(job=job.id), reports.SourceTimes)
        )

    def anew(self, job: reports.JobInfo) -> reports.JobInfo:
        """As it is now."""
        return (self.rows(job.host, control.Find(job=job.id), reports.JobInfo) or [job])[0]

    def _if_known(self, job: reports.JobInfo, request: control.Request, kind: type[R]) -> list[R]:
        """For a view that has more to show, so there are no rows from a daemon that is too old."""
        try:
            return self.rows(job.host, request, kind)
        except OldDaemon:
            return []

    def fail(self, host: str | None, error: HostcallError) -> None:
        """Raises, unless the caller has chosen to go on with the other daemons."""
        if not (self.several and self._on_error):
            raise error
        self._failed.add(host)
        self._on_error(error if str(host) in str(error) else HostcallError(f"{host}: {error}"))

    def close(self) -> None:
        for connection in self._connections.values():
            connection.close()


def _place(given: str) -> homes.Home | remote.Remote:
    if os.path.isdir(given):
        return homes.find(given)
    return remote.Remote.parse(given)
