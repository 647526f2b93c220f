"""The commands about jobs. Their further keywords are `rank` and `device`."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any

import click

from hostcall.errors import HostcallError
from hostcall.text import counted, remark
from hostcall.wire.reports import JobInfo
from hostcall_client import checks, progress
from hostcall_client.client import Client
from hostcall_client.commands import shared
from hostcall_client.commands.shared import flag
from hostcall_client.daemons import Daemons
from hostcall_client.output.lines import Gap
from hostcall_client.output.tail import Tail
from hostcall_client.render import show

_READING_HEAP = "reading the heap's records"


@click.command()
@shared.querying(Client)
@shared.optional_job
@shared.as_json
def ps(client: Client, job: str | None, as_json: bool, **chosen: Any) -> None:
    """List jobs, newest first."""
    jobs = client.ps(job, **chosen)
    (show.as_json if as_json else show.jobs)(jobs)
    if not jobs:
        remark("no jobs")
    for found in jobs:
        for problem in found.problems:
            remark(f"job {found.id}: {problem}")


def _coordinates(_: click.Context, option: click.Parameter, given: str | None) -> list[int] | None:
    try:
        return None if given is None else [int(part) for part in given.strip("[]() ").split(",")]
    except ValueError:
        raise ValueError(f"--{option.name} takes x, x,y or x,y,z, not {given!r}") from None


@click.command()
@shared.querying(Daemons)
@shared.optional_job
@flag("--follow", "-f", help="Until the job ends.")
@click.option("--lines", "-n", "n", type=int, help="The last N lines.", metavar="N")
@flag("--raw", help="The exact bytes, control codes too.")
@flag("--bare", help="Leave out who printed each line.")
@click.option("--kernel", help="Only this kernel.")
@click.option("--block", callback=_coordinates, metavar="X[,Y[,Z]]", help="Only this block.")
@click.option("--thread", callback=_coordinates, metavar="X[,Y[,Z]]", help="Only this thread.")
@click.option("--grep", metavar="REGEX", help="Only lines that match.")
@shared.since
@flag("--collapse", help="Count a block's repeats.")
@flag("--sort", help="By launch, block and thread.")
@shared.as_json
def tail(
    daemons: Daemons, job: str | None, raw: bool, bare: bool, as_json: bool, **options: Any
) -> None:
    """Show a job's output, by default the newest job's."""
    if raw and (as_json or options["collapse"]):
        raise ValueError("--raw is the exact bytes, so it goes with neither --json nor --collapse")
    reading = Tail(daemons, job, **options)
    with progress.showing("reading", wanted=not options["follow"]) as reading.progress:
        if raw:
            for chunk in reading.raw():
                reading.progress.make_way()
                if isinstance(chunk, Gap):
                    remark(f"{counted(chunk.dropped, 'printf call')} of job {chunk.job} lost here")
                else:
                    sys.stdout.buffer.write(chunk)
                    sys.stdout.buffer.flush()
            return
        name_jobs = len(reading.jobs) > 1 or reading.jobs[0].rank is not None
        for number, items in enumerate(reading.batches()):
            reading.progress.make_way()
            if as_json:
                show.as_json(map(show.line_fields, items))
            else:
                if not (number and options["sort"]):  # sorted lines all have one form
                    name_jobs |= items[0].job != reading.jobs[0].id
                show.lines(items, name_jobs and not bare, bare)


@click.command()
@shared.querying(Client)
@shared.job
@shared.check
@shared.allow_empty
@shared.as_json
def errors(
    client: Client, job: str, check: bool, allow_empty: bool, as_json: bool, **chosen: Any
) -> int:
    """Show a job's failures by site, first fault first."""
    groups = client.errors(job, **chosen)
    jobs = client.ps(job, **chosen)
    (show.as_json if as_json else show.errors)(groups)
    complete = all(found.errors_complete for found in jobs)
    return _conclude("errors", jobs, bool(groups), complete, check, allow_empty)


@click.command()
@shared.querying(Client)
@shared.job
@click.option("--address", metavar="A", help="Show the block that holds it.")
@flag("--launches", help="A row for each launch.")
@flag("--sizes", help="A histogram for each kernel.")
@shared.as_json
def allocs(
    client: Client,
    job: str,
    address: str | None,
    launches: bool,
    sizes: bool,
    as_json: bool,
    **chosen: Any,
) -> None:
    """Show the heap's books for each kernel."""
    if launches + sizes + (address is not None) > 1:
        raise ValueError("choose one of --launches, --sizes and --address")
    if address is not None:
        wanted = _address(address)
        if not (blocks := client.blocks_at(job, wanted, **chosen)):
            raise HostcallError(f"no live block holds {wanted:#x}")
        return show.as_json(blocks) if as_json else show.blocks(blocks, wanted)
    with progress.showing(_READING_HEAP):
        rows = client.allocs(job, launches=launches, **chosen)
        jobs = client.ps(job, **chosen)
    (show.as_json if as_json else show.sizes if sizes else show.allocs)(rows)
    _conclude("allocations", jobs, bool(rows), all(found.heap_complete for found in jobs))


@click.command()
@shared.querying(Client)
@shared.job
@shared.since
@shared.check
@shared.allow_empty
@shared.as_json
def leaks(
    client: Client,
    job: str,
    since: str | None,
    check: bool,
    allow_empty: bool,
    as_json: bool,
    **chosen: Any,
) -> int:
    """Show live heap blocks by the site that allocated them."""
    with progress.showing(_READING_HEAP):
        rows = client.leaks(job, since=since, **chosen)
        jobs = client.ps(job, **chosen)
    (show.as_json if as_json else show.leaks)(rows)
    complete = all(found.heap_complete for found in jobs)
    # With records missing, a block that looks live may have been freed.
    found = bool(rows) and (complete or not check)
    return _conclude("leaks", jobs, found, complete, check, allow_empty)


@click.command()
@shared.querying(Client)
@shared.job
@shared.as_json
def where(client: Client, job: str, as_json: bool, **chosen: Any) -> None:
    """Show warps by their latest marker, smallest group first."""
    rows = client.where(job, **chosen)
    (show.as_json if as_json else show.markers)(rows)
    if not rows:
        remark("no warp is at a marker or in a call: a kernel sets one with hc::mark")


@click.command()
@shared.querying(Client)
@shared.job
@click.argument("name")
def mark(client: Client, job: str, name: str, **chosen: Any) -> None:
    """Name this moment in a job, for --since."""
    client.mark(job, name, **chosen)


@click.command()
@shared.querying(Client)
@shared.job
def rm(client: Client, job: str, **chosen: Any) -> None:
    """Delete a job that has ended."""
    remark(f"deleted {', '.join(client.rm(job, **chosen))}")


def _conclude(
    what: str,
    jobs: Sequence[JobInfo],
    found: bool,
    complete: bool,
    check: bool = False,
    allow_empty: bool = False,
) -> int:
    """Remarks on a report that is empty or may lack rows, and returns the exit status."""
    instrumented = any(job.instrumented for job in jobs)
    result = checks.Check(
        found=found, complete=complete, instrumented=instrumented, allow_empty=allow_empty
    )
    if check and result.status() == checks.UNKNOWN:
        raise HostcallError(result.cannot_tell(f"there are {what}"))
    if reason := result.incomplete_reason():
        remark(reason)
    elif not found:
        remark(f"no {what}")
    return result.status() if check else 0


def _address(given: str) -> int:
    try:
        if 0 <= (address := int(given, 0)) < 2**63:
            return address
    except ValueError:
        pass
    raise ValueError(f"--address takes a number such as 0x7f2a00000040, not {given!r}")
