"""The commands about jobs."""

from __future__ import annotations

import sys
from typing import Annotated

import typer

from hostcall.errors import HostcallError
from hostcall.text import counted, remark
from hostcall_client import checks, views
from hostcall_client.commands.shared import (
    All,
    AllowEmpty,
    Check,
    Connect,
    Device,
    Job,
    Json,
    Rank,
    Since,
    asking,
)
from hostcall_client.lines import Gap


def ps(
    rank: Rank = None,
    device: Device = None,
    as_json: Json = False,
    all_users: All = False,
    connect: Connect = None,
) -> None:
    """List jobs, newest first."""
    with asking(connect, all_users) as client:
        jobs = client.ps(rank=rank, device=device)
        (views.as_json if as_json else views.jobs)(jobs)
    if not jobs:
        remark("no jobs")
    for job in jobs:
        for problem in job.problems:
            remark(f"job {job.id}: {problem}")


def tail(
    job: Annotated[
        str | None, typer.Argument(help="An id or a name. Default: the newest.", metavar="[JOB]")
    ] = None,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Until the job ends.")] = False,
    n: Annotated[int | None, typer.Option("--lines", "-n", help="The last N lines.")] = None,
    raw: Annotated[bool, typer.Option("--raw", help="The exact bytes, control codes too.")] = False,
    bare: Annotated[bool, typer.Option("--bare", help="Leave out who printed each line.")] = False,
    kernel: Annotated[str | None, typer.Option(help="Only this kernel.")] = None,
    block: Annotated[str | None, typer.Option(help="Only this block: x[,y[,z]].")] = None,
    thread: Annotated[str | None, typer.Option(help="Only this thread: x[,y[,z]].")] = None,
    grep: Annotated[str | None, typer.Option(help="Only lines that match this regex.")] = None,
    since: Since = None,
    collapse: Annotated[bool, typer.Option("--collapse", help="Count a block's repeats.")] = False,
    sort: Annotated[bool, typer.Option("--sort", help="By launch, block and thread.")] = False,
    rank: Rank = None,
    device: Device = None,
    as_json: Json = False,
    all_users: All = False,
    connect: Connect = None,
) -> None:
    """Show a job's output."""
    if raw and (as_json or collapse):
        raise ValueError("--raw is the exact bytes, so it goes with neither --json nor --collapse")
    with asking(connect, all_users) as client:
        reading = client._tail(
            job,
            follow=follow,
            n=n,
            kernel=kernel,
            block=_coordinates("--block", block),
            thread=_coordinates("--thread", thread),
            grep=grep,
            since=since,
            collapse=collapse,
            sort=sort,
            rank=rank,
            device=device,
        )
        if raw:
            for chunk in reading.raw():
                if isinstance(chunk, Gap):
                    remark(f"{counted(chunk.dropped, 'printf call')} of job {chunk.job} lost here")
                else:
                    sys.stdout.buffer.write(chunk)
                    sys.stdout.buffer.flush()
            return
        name_jobs = len(reading.jobs) > 1 or reading.jobs[0].rank is not None
        for items in reading.batches():
            if as_json:
                views.as_json(map(views.line_fields, items))
            else:
                name_jobs |= any(item.job != reading.jobs[0].id for item in items[:1])
                views.lines(items, name_jobs and not bare, bare)


def errors(
    job: Job,
    check: Check = False,
    allow_empty: AllowEmpty = False,
    rank: Rank = None,
    device: Device = None,
    as_json: Json = False,
    all_users: All = False,
    connect: Connect = None,
) -> None:
    """Show a job's failures by site, first fault first."""
    with asking(connect, all_users) as client:
        groups = client.errors(job, rank=rank, device=device)
        jobs = client.ps(job, rank=rank, device=device)
        (views.as_json if as_json else views.errors)(groups)
    complete = all(found.errors_complete for found in jobs)
    raise typer.Exit(checks.conclude("errors", jobs, bool(groups), complete, check, allow_empty))


def allocs(
    job: Job,
    address: Annotated[str | None, typer.Option(help="Show the block that holds it.")] = None,
    launches: Annotated[bool, typer.Option("--launches", help="A row for each launch.")] = False,
    sizes: Annotated[bool, typer.Option("--sizes", help="A histogram for each kernel.")] = False,
    rank: Rank = None,
    device: Device = None,
    as_json: Json = False,
    all_users: All = False,
    connect: Connect = None,
) -> None:
    """Show the heap's books for each kernel."""
    if launches + sizes + (address is not None) > 1:
        raise ValueError("choose one of --launches, --sizes and --address")
    with asking(connect, all_users) as client:
        if address is not None:
            wanted = _address(address)
            if not (blocks := client.blocks_at(job, wanted, rank=rank, device=device)):
                raise HostcallError(f"no live block holds {wanted:#x}")
            return views.as_json(blocks) if as_json else views.blocks(blocks, wanted)
        rows = client.allocs(job, launches=launches, rank=rank, device=device)
        jobs = client.ps(job, rank=rank, device=device)
        (views.as_json if as_json else views.sizes if sizes else views.allocs)(rows)
    complete = all(found.heap_complete for found in jobs)
    checks.conclude("allocations", jobs, bool(rows), complete)


def leaks(
    job: Job,
    since: Since = None,
    check: Check = False,
    allow_empty: AllowEmpty = False,
    rank: Rank = None,
    device: Device = None,
    as_json: Json = False,
    all_users: All = False,
    connect: Connect = None,
) -> None:
    """Show live heap blocks by the site that allocated them, largest first."""
    with asking(connect, all_users) as client:
        rows = client.leaks(job, since=since, rank=rank, device=device)
        jobs = client.ps(job, rank=rank, device=device)
        (views.as_json if as_json else views.leaks)(rows)
    complete = all(found.heap_complete for found in jobs)
    # With records missing, a block that looks live may have been freed.
    found = bool(rows) and (complete or not check)
    raise typer.Exit(checks.conclude("leaks", jobs, found, complete, check, allow_empty))


def where(
    job: Job,
    rank: Rank = None,
    device: Device = None,
    as_json: Json = False,
    all_users: All = False,
    connect: Connect = None,
) -> None:
    """Show warps by their latest marker, smallest group first."""
    with asking(connect, all_users) as client:
        rows = client.where(job, rank=rank, device=device)
        (views.as_json if as_json else views.markers)(rows)
    if not rows:
        remark("no warp is at a marker or in a call")


def mark(
    job: Job,
    name: Annotated[str, typer.Argument(help="What --since will call it.", metavar="NAME")],
    rank: Rank = None,
    device: Device = None,
    all_users: All = False,
    connect: Connect = None,
) -> None:
    """Name this moment in a job."""
    with asking(connect, all_users) as client:
        client.mark(job, name, rank=rank, device=device)


def rm(
    job: Job,
    rank: Rank = None,
    device: Device = None,
    all_users: All = False,
    connect: Connect = None,
) -> None:
    """Delete a job that has ended."""
    with asking(connect, all_users) as client:
        remark(f"deleted {', '.join(client.rm(job, rank=rank, device=device))}")


def _coordinates(flag: str, given: str | None) -> list[int] | None:
    try:
        return None if given is None else [int(part) for part in given.strip("[]() ").split(",")]
    except ValueError:
        raise ValueError(f"{flag} takes x, x,y or x,y,z, not {given!r}") from None


def _address(given: str) -> int:
    try:
        if 0 <= (address := int(given, 0)) < 2**63:
            return address
    except ValueError:
        pass
    raise ValueError(f"--address takes a number such as 0x7f2a00000040, not {given!r}")
