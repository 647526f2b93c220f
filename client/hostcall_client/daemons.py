"""The daemons that a client asks: this machine's, or several others as if they were one."""

import os
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, TypeVar

import msgspec

from hostcall.errors import HostcallError
from hostcall.facts.jobs import JobInfo
from hostcall.facts.rows import Row
from hostcall.facts.run import Fact, Run, joined
from hostcall.facts.stacks import Frame
from hostcall.facts.stalls import Collectives, HostThread
from hostcall.wire.homes import home as homes
from hostcall.wire.queries import control, remote
from hostcall.wire.queries.connection import Connection
from hostcall.wording.text import as_stored

R = TypeVar("R", bound=Row)
F = TypeVar("F", bound=control.Find)

_CONNECT_SECONDS = 10.0
_FACT: Any = Fact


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

    def connection_to(self, job: Row) -> Connection:
        return self._connections[job.host]

    def find(self, request: control.Find) -> list[JobInfo]:
        """Newest first. A name means the newest run of that name on each daemon."""
        return sorted(self._of_all(request, JobInfo), key=lambda job: -job.started)

    def named_or_newest(
        self, job: str | None, rank: int | None, device: int | None
    ) -> list[JobInfo]:
        """The jobs that an id or name means, or else those of the newest run. Oldest first."""
        request = self._selection(control.Find, job, rank, device)
        return self.find(request)[::-1] or _none_chosen(request)

    def run(self, job: str | None, rank: int | None = None, device: int | None = None) -> Run:
        """The facts of the same jobs, in one request to each daemon."""
        request = self._selection(control.GetFacts, job, rank, device)
        return Run.of(joined(self._of_all(request, _FACT)) or _none_chosen(request))

    def run_under(self, token: str) -> Run:
        """Those of the jobs under one `hostcall run`, which may be none."""
        return Run.of(joined(self._of_all(control.GetFacts(under=token), _FACT)))

    def run_of(self, jobs: Sequence[JobInfo]) -> Run:
        """Those of jobs that have been found before."""
        return Run.of(joined(self.rows_of(jobs, control.GetFacts(), _FACT)))

    def rows(self, host: str | None, request: control.Request, kind: type[R]) -> list[R]:
        rows = [] if host in self._failed else self._connections[host].rows(request, kind)
        if host:
            _note_host(rows, host)
        return rows

    def rows_of(self, jobs: Sequence[JobInfo], request: control.Request, kind: type[R]) -> list[R]:
        """Puts the request to each job's daemon, with that job's id."""
        return [
            row
            for job in jobs
            for row in self.rows(job.host, msgspec.structs.replace(request, job=job.id), kind)
        ]

    def _selection(self, kind: type[F], job: str | None, rank: int | None, device: int | None) -> F:
        return kind(
            job=as_stored(job), newest=True, rank=rank, device=device, all_users=self.all_users
        )

    def _of_all(self, request: control.Find, kind: type[R]) -> list[R]:
        self._failed.clear()
        if not self.several:
            return self.rows(next(iter(self._connections)), request, kind)
        from concurrent.futures import ThreadPoolExecutor  # it would slow each command's start

        lenient = msgspec.structs.replace(request, missing_ok=True)
        with ThreadPoolExecutor(64) as pool:  # so that those that are down cost one wait together
            asked = {h: pool.submit(self.rows, h, lenient, kind) for h in self._connections}
        rows = []
        for host, answer in asked.items():
            try:
                rows += answer.result()
            except HostcallError as error:
                self.fail(host, error)
        narrowed = request.rank is not None or request.device is not None
        if not rows and not narrowed and (request.job is not None or request.newest):
            raise HostcallError(control.no_such_job(request.job))
        return rows

    def fail(self, host: str | None, error: HostcallError) -> None:
        """Raises, unless the caller has chosen to go on with the other daemons."""
        if not (self.several and self._on_error):
            raise error
        self._failed.add(host)
        self._on_error(error if str(host) in str(error) else HostcallError(f"{host}: {error}"))

    def close(self) -> None:
        for connection in self._connections.values():
            connection.close()


def _none_chosen(request: control.Find) -> NoReturn:
    asked = (("rank", request.rank), ("device", request.device))
    chosen = " and ".join(f"{name} {value}" for name, value in asked if value is not None)
    raise HostcallError(f"the job has no {chosen}: `hostcall ps` shows what it has")


def _note_host(value: object, host: str) -> None:
    """On each row within it."""
    if isinstance(value, Row):
        value.host = host
    if isinstance(value, msgspec.Struct) and not isinstance(
        value, Frame | HostThread | Collectives
    ):
        value = [*msgspec.structs.astuple(value)]
    for inner in value if isinstance(value, list) else ():
        _note_host(inner, host)


def _place(given: str) -> homes.Home | remote.Remote:
    if os.path.isdir(given):
        return homes.find(given)
    return remote.Remote.parse(given)
