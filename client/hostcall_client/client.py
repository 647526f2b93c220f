"""Every query of the `hostcall` command, for Python."""

from __future__ import annotations

import itertools
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

from hostcall.errors import HostcallError
from hostcall.facts import reports
from hostcall.views.cells import Leaks
from hostcall.wire.queries import control, memory_kinds
from hostcall.wire.queries import since as times
from hostcall.wording.text import as_stored
from hostcall_client import diagnosis
from hostcall_client.daemons import Daemons
from hostcall_client.diagnosis import stopping
from hostcall_client.diagnosis.answer import Diagnosis
from hostcall_client.memory import host_rows
from hostcall_client.output.lines import Gap, Item

R = TypeVar("R", bound=reports.Row)
M = TypeVar("M", reports.Leak, reports.Allocs)


class Client:
    """A connection to a home's daemon, for one thread at a time.

    `job` is an id, or a name that means the newest run of that name. `rank` and `device` choose
    among a run's jobs. `memory` is "heap", the default, "driver", "pool" or "all". Whatever cannot
    be done raises hostcall.HostcallError.

    `connect` names other daemons, as --connect does, and their answers are merged. With `on_error`,
    the failure of one of several goes to that function, and the query goes on without it.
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
        self._daemons = Daemons(
            home, all_users=all_users, timeout=timeout, connect=connect, on_error=on_error
        )

    def __enter__(self) -> Client:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._daemons.close()

    def ps(
        self, job: str | None = None, *, rank: int | None = None, device: int | None = None
    ) -> list[reports.JobInfo]:
        """Newest first: all jobs, or those that `job` means."""
        request = control.Find(
            job=as_stored(job), rank=rank, device=device, all_users=self._daemons.all_users
        )
        return self._daemons.find(request)

    def tail(self, job: str | None = None, **options: Any) -> Iterator[Item]:
        """The lines of a job, or of the newest, with a Gap wherever some are missing.

        The options are follow, n, kernel, block, thread, grep, since, collapse, sort, rank and
        device, as for the command.
        """
        from hostcall_client.output.tail import Tail  # it would slow each command's start

        return itertools.chain.from_iterable(Tail(self._daemons, job, **options).batches())

    def raw(self, job: str | None = None, **options: Any) -> Iterator[bytes | Gap]:
        """As `tail`, but the exact bytes, in chunks. It is many times faster."""
        from hostcall_client.output.tail import Tail

        chunks = Tail(self._daemons, job, **options).raw()
        return (chunk if isinstance(chunk, Gap) else bytes(chunk) for chunk in chunks)

    def errors(
        self,
        job: str,
        *,
        memory: str | None = None,
        rank: int | None = None,
        device: int | None = None,
    ) -> list[reports.ErrorGroup]:
        """Failures by site, first fault first. A `memory` other than the heap adds the host's
        failed allocation and frees."""
        jobs = self._jobs(job, rank, device)
        rows = self._ask(jobs, lambda id: control.GetErrors(job=id), reports.ErrorGroup)
        if memory_kinds.named(memory) != ("heap",):
            rows += self._ask(jobs, lambda id: control.GetHostErrors(job=id), reports.ErrorGroup)
        return reports.earliest_first(rows)

    def launches(
        self,
        job: str,
        *,
        n: int = 20,
        kernel: str | None = None,
        rank: int | None = None,
        device: int | None = None,
    ) -> list[reports.Launch]:
        """The last `n` launches of each job, oldest first. Only `hostcall run` records them."""
        if n < 0:
            raise ValueError(f"n must be 0 or more, not {n}")

        def request(id: str) -> control.Request:
            return control.GetLaunches(job=id, last=min(n, 2**31), kernel=as_stored(kernel))

        rows = self._ask_each(job, rank, device, request, reports.Launch)
        return sorted(rows, key=lambda row: row.time)

    def allocs(
        self,
        job: str,
        *,
        launches: bool = False,
        memory: str | None = None,
        rank: int | None = None,
        device: int | None = None,
    ) -> list[reports.Allocs]:
        """Memory use for each kernel or host line, most live bytes first. Or else the heap's for
        each launch, oldest first."""
        if launches and "heap" not in memory_kinds.named(memory):
            raise ValueError("only the kernels' heap has a row for each launch")
        rows = self._of_kinds(
            self._jobs(job, rank, device),
            None if launches else memory,
            lambda id: control.GetAllocs(job=id, by_launch=launches),
            lambda id: control.GetHostAllocs(job=id),
            reports.Allocs,
        )
        return rows if launches else sorted(rows, key=reports.Allocs.order)

    def holdings(
        self, job: str, *, rank: int | None = None, device: int | None = None
    ) -> list[reports.Holding]:
        """What the user, each pool, each of CUDA's libraries and hostcall hold of the memory that
        the host has allocated. Only `hostcall run` keeps those books."""
        return self._ask_each(
            job, rank, device, lambda id: control.GetHoldings(job=id), reports.Holding
        )

    def blocks_at(
        self,
        job: str,
        address: int,
        *,
        memory: str | None = None,
        freed: bool = False,
        rank: int | None = None,
        device: int | None = None,
    ) -> list[reports.Block]:
        """The live block that holds the address, in each job that has one. With `freed`, it can
        also be a block from the host that was lately freed there."""
        jobs, kinds = self._jobs(job, rank, device), memory_kinds.named(memory)
        rows = []
        if "heap" in kinds:
            rows += self._ask(
                jobs, lambda id: control.GetBlock(job=id, address=address), reports.Block
            )
        if kinds != ("heap",):
            kind: Any = "all" if len(kinds) > 1 else kinds[0]
            rows += self._ask(
                jobs,
                lambda id: control.GetHostBlock(job=id, address=address, memory=kind),
                reports.Block,
            )
        return [row for row in rows if freed or row.freed is None]

    def leaks(
        self,
        job: str,
        *,
        since: times.Since = None,
        memory: str | None = None,
        rank: int | None = None,
        device: int | None = None,
    ) -> list[reports.Leak]:
        """Live blocks by the site that allocated them, largest first."""
        start = times.resolve(since)
        rows = self._of_kinds(
            self._jobs(job, rank, device),
            memory,
            lambda id: control.GetLeaks(job=id, since=start),
            lambda id: control.GetHostLeaks(job=id, since=start),
            reports.Leak,
        )
        return Leaks(sorted(rows, key=reports.Leak.order), memory)

    def where(
        self,
        job: str,
        *,
        launches: bool = False,
        stop: bool = False,
        rank: int | None = None,
        device: int | None = None,
    ) -> list[reports.Marker]:
        """Warps by their latest marker, and calls that wait. The smallest groups come first.

        With `launches`, the launch that each busy stream stands at comes before those. `stop` ends
        a job of `hostcall run --exact`, and groups its warps by their source lines instead.
        """
        jobs = self._jobs(job, rank, device)
        streams = [row for each in jobs if launches for row in self._daemons.streams(each)]
        if stop:
            rows = [row for row in stopping.stop(self._daemons, jobs) if row.warps]
        else:
            rows = self._ask(jobs, lambda id: control.GetMarkers(job=id), reports.Marker)
        return [row for row in streams if row.state != "done"] + sorted(
            rows, key=reports.Marker.order
        )

    def why(
        self, job: str | None = None, *, rank: int | None = None, device: int | None = None
    ) -> Diagnosis:
        """What went wrong first in a run, or in the newest, and what to try next."""
        return diagnosis.of_run(self._daemons, self._daemons.named_or_newest(job, rank, device))

    def mark(
        self, job: str, name: str, *, rank: int | None = None, device: int | None = None
    ) -> None:
        """Sets a time mark for `since`, after all that the daemon has stored so far."""
        name = times.check_mark_name(name)
        for found in self._jobs(job, rank, device):
            self._daemons.connection_to(found).one(
                control.SetMark(job=found.id, name=name), type(None)
            )

    def rm(self, job: str, *, rank: int | None = None, device: int | None = None) -> list[str]:
        """Deletes a job or a run that has ended, and returns the ids of the jobs."""
        jobs = self._jobs(job, rank, device)
        if running := [found.id for found in jobs if found.state == "running"]:
            raise HostcallError(f"job {running[0]} is running: end it first")
        for found in jobs:
            self._daemons.connection_to(found).one(control.Remove(job=found.id), type(None))
        return [found.id for found in jobs]

    def export(
        self,
        job: str,
        format: str,
        path: str | os.PathLike[str],
        *,
        rank: int | None = None,
        device: int | None = None,
    ) -> None:
        """Writes a "home", a "trace", an "html" page or a "speedscope" flame graph."""
        from hostcall_client import export  # it would slow each command's start

        export.write(self._daemons, self._jobs(job, rank, device), format, Path(path))

    def status(self) -> reports.Status:
        return self._daemons.only_connection().one(control.GetStatus(), reports.Status)

    def logs(self, n: int = 100) -> list[dict[str, Any]]:
        """The daemon's last log entries, each with `time`, `level` and `event`."""
        return self._daemons.only_connection().rows(control.GetLogs(count=n), dict[str, Any])

    def _jobs(self, job: str, rank: int | None, device: int | None) -> list[reports.JobInfo]:
        """Oldest first."""
        if job is None:  # which the daemon would take for the newest
            raise TypeError("job must be a job's id or name, not None")
        return self._daemons.named_or_newest(job, rank, device)

    def _of_kinds(
        self,
        jobs: list[reports.JobInfo],
        memory: str | None,
        of_heap: Callable[[str], control.Request],
        of_host: Callable[[str], control.HostRequest],
        kind: type[M],
    ) -> list[M]:
        kinds = memory_kinds.named(memory)
        rows = self._ask(jobs, of_heap, kind) if "heap" in kinds else []
        for job in jobs if kinds != ("heap",) else ():
            rows += host_rows(self._daemons, job, of_host(job.id), kind, memory)
        return rows

    def _ask_each(
        self,
        job: str,
        rank: int | None,
        device: int | None,
        request: Callable[[str], control.Request],
        kind: type[R],
    ) -> list[R]:
        return self._ask(self._jobs(job, rank, device), request, kind)

    def _ask(
        self, jobs: list[reports.JobInfo], request: Callable[[str], control.Request], kind: type[R]
    ) -> list[R]:
        return [
            row for found in jobs for row in self._daemons.rows(found.host, request(found.id), kind)
        ]
