"""Every query of the `hostcall` command, for Python."""

from __future__ import annotations

import itertools
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from hostcall import diagnosis
from hostcall.errors import HostcallError
from hostcall.facts.jobs import JobInfo, Status
from hostcall.facts.launches import Candidate, Launch  # noqa: F401, for __init__.py
from hostcall.facts.memory import Allocs, Block, Holding, Leak
from hostcall.facts.run import Run
from hostcall.facts.shortage import Segment
from hostcall.facts.stacks import Frame  # noqa: F401, for __init__.py
from hostcall.views import flat_rows, screen
from hostcall.views.cells import Leaks
from hostcall.views.flat_rows import ErrorGroup, Marker
from hostcall.views.screen import Diagnosis
from hostcall.wire.queries import control, memory_kinds
from hostcall.wire.queries import since as times
from hostcall.wording.text import as_stored
from hostcall_client import stopping
from hostcall_client.daemons import Daemons
from hostcall_client.output.lines import Gap, Line


class Client:
    """A connection to a home's daemon, for one thread at a time.

    `job` is an id, or a name that means the newest run of that name. `rank` and `device` choose
    among a run's jobs. `memory` is "heap", "driver", "pool" or "all", which is the default.
    Whatever cannot be done raises hostcall.HostcallError.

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
    ) -> list[JobInfo]:
        """Newest first: all jobs, or those that `job` means."""
        request = control.Find(
            job=as_stored(job), rank=rank, device=device, all_users=self._daemons.all_users
        )
        return self._daemons.find(request)

    def tail(self, job: str | None = None, **options: Any) -> Iterator[Line | Gap]:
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
    ) -> list[ErrorGroup]:
        """Failures by site, earliest first. `memory="heap"` leaves out the host's failed allocation
        and frees."""
        run = self._run(job, rank, device)
        if memory_kinds.judged(memory) != ("heap",):
            run.require("allocations")
        return flat_rows.of_failures(run, memory)

    def launches(
        self,
        job: str,
        *,
        n: int = 20,
        kernel: str | None = None,
        rank: int | None = None,
        device: int | None = None,
    ) -> list[Launch]:
        """The last `n` launches of each job, oldest first. Only `hostcall run` records them."""
        if n < 0:
            raise ValueError(f"n must be 0 or more, not {n}")

        request = control.GetLaunches(last=min(n, 2**31), kernel=as_stored(kernel))
        rows = self._daemons.rows_of(self._jobs(job, rank, device), request, Launch)
        return sorted(rows, key=lambda row: row.time)

    def allocs(
        self,
        job: str,
        *,
        launches: bool = False,
        memory: str | None = None,
        rank: int | None = None,
        device: int | None = None,
    ) -> list[Allocs]:
        """Memory use for each kernel or host line, most live bytes first. Or else the heap's for
        each launch, oldest first."""
        request = control.GetAllocs(
            by_launch=launches, memory=memory_kinds.checked(memory, launches)
        )
        rows = self._daemons.rows_of(self._jobs(job, rank, device), request, Allocs)
        return rows if launches else sorted(rows, key=Allocs.order)

    def holdings(
        self, job: str, *, rank: int | None = None, device: int | None = None
    ) -> list[Holding]:
        """What the user, each pool, each of CUDA's libraries and hostcall hold of the memory that
        the host has allocated. Only `hostcall run` tracks that."""
        run = self._run(job, rank, device)
        run.require("allocations")
        return run.holdings

    def segments(
        self, job: str, *, rank: int | None = None, device: int | None = None
    ) -> list[Segment]:
        """The largest ranges that torch's and CuPy's pools have from the driver, with the blocks in
        them. For a job that has run out of memory, they are as they were then."""
        return self._daemons.rows_of(self._jobs(job, rank, device), control.GetSegments(), Segment)

    def blocks_at(
        self,
        job: str,
        address: int,
        *,
        memory: str | None = None,
        freed: bool = False,
        rank: int | None = None,
        device: int | None = None,
    ) -> list[Block]:
        """The live block that holds the address, in each job that has one. With `freed`, it can
        also be a block from the host that was lately freed there."""
        request = control.GetBlock(address=address, memory=memory_kinds.checked(memory))
        rows = self._daemons.rows_of(self._jobs(job, rank, device), request, Block)
        return [row for row in rows if freed or row.freed is None]

    def leaks(
        self,
        job: str,
        *,
        since: times.Since = None,
        memory: str | None = None,
        rank: int | None = None,
        device: int | None = None,
    ) -> list[Leak]:
        """Live blocks by the site that allocated them, largest first."""
        request = control.GetLeaks(since=times.resolve(since), memory=memory_kinds.checked(memory))
        rows = self._daemons.rows_of(self._jobs(job, rank, device), request, Leak)
        return Leaks(sorted(rows, key=Leak.order), memory)

    def where(
        self,
        job: str,
        *,
        launches: bool = False,
        stop: bool = False,
        rank: int | None = None,
        device: int | None = None,
    ) -> list[Marker]:
        """The launch that each busy stream is at, or an idle GPU's last. Then warps by their latest
        marker, and calls that wait, with the smallest groups first.

        `launches` leaves out idle GPUs. `stop` ends a job of `hostcall run --exact`, and groups its
        warps by their source lines instead.
        """
        run = self._run(job, rank, device)
        run.require("launches", "markers")
        warps = stopping.stop(self._daemons, run.infos) if stop else run.warps
        return flat_rows.of_progress(run.streams(busy_only=launches), warps)

    def why(
        self, job: str | None = None, *, rank: int | None = None, device: int | None = None
    ) -> Diagnosis:
        """What went wrong first in a run, or in the newest, and what to try next."""
        return screen.worded(diagnosis.diagnose(self._daemons.run(job, rank, device)))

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

    def status(self) -> Status:
        return self._daemons.only_connection().one(control.GetStatus(), Status)

    def logs(self, n: int = 100) -> list[dict[str, Any]]:
        """The daemon's last log entries, each with `time`, `level` and `event`."""
        return self._daemons.only_connection().rows(control.GetLogs(count=n), dict[str, Any])

    def _jobs(self, job: str, rank: int | None, device: int | None) -> list[JobInfo]:
        """Oldest first."""
        return self._daemons.named_or_newest(_given(job), rank, device)

    def _run(self, job: str, rank: int | None, device: int | None) -> Run:
        return self._daemons.run(_given(job), rank, device)


def daemons_of(client: Client) -> Daemons:
    """For hostcall's own code, which also reads the facts behind a client's rows."""
    return client._daemons


def _given(job: str) -> str:
    if job is None:  # which the daemon would take for the newest
        raise TypeError("job must be a job's id or name, not None")
    return job
