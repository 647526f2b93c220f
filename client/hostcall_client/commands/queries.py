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
from hostcall_client.render import show

_READING_HEAP = "reading the heap's records"


@click.command(epilog=shared.ABOUT_JOB)
@shared.querying(Client)
@shared.optional_job
@shared.as_json
def ps(client: Client, job: str | None, as_json: bool, **chosen: Any) -> None:
    """List jobs, newest first.

    A job is one process's use of one GPU. LINES counts its printf calls that were stored, and
    DROPPED those that were not. The state `lost` means that it did not end cleanly.

    \b
    Examples:
      hostcall ps
      hostcall ps train --json
    """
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


@click.command(epilog=shared.ABOUT_JOB)
@shared.querying(Daemons)
@shared.optional_job
@flag("--follow", "-f", help="Keep showing new lines until the job ends.")
@click.option(
    "--lines", "-n", "n", type=int, help="Only the last N lines that pass the filters.", metavar="N"
)
@flag("--raw", help="Write the exact bytes that were printed, control codes included.")
@flag("--bare", help="Show the text alone, without its kernel, source line and thread.")
@click.option(
    "--kernel", metavar="NAME", help="Only lines from this kernel. `step` matches `sim::step<T>`."
)
@click.option(
    "--block", callback=_coordinates, metavar="X[,Y[,Z]]", help="Only lines from this blockIdx."
)
@click.option(
    "--thread", callback=_coordinates, metavar="X[,Y[,Z]]", help="Only lines from this threadIdx."
)
@click.option(
    "--grep", metavar="REGEX", help="Only lines that match this Python regular expression."
)
@shared.since
@flag("--collapse", help="Show the equal lines of a block's printf once, with their count.")
@flag("--sort", help="Order lines by launch, block and thread, and not as they arrived.")
@shared.as_json
def tail(
    daemons: Daemons, job: str | None, raw: bool, bare: bool, as_json: bool, **options: Any
) -> None:
    """Show what a job's kernels printed.

    Without JOB, it shows the newest run. Each line starts with who printed it: in
    `step sim.cu:12 b3 t17 | text`, thread 17 of block 3 of the kernel `step`.

    \b
    Examples:
      hostcall tail -f
      hostcall tail train -n 20 --kernel step --grep nan
    """
    from hostcall_client.output.tail import Tail  # it would slow each command's start

    if raw and (as_json or options["collapse"]):
        raise ValueError("--raw is the exact bytes, so it goes with neither --json nor --collapse")
    reading = Tail(daemons, job, **options)
    reading.numbered = as_json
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


@click.command(epilog=shared.ABOUT_JOB)
@shared.querying(Client)
@shared.job
@shared.check
@shared.allow_empty
@shared.as_json
def errors(
    client: Client, job: str, check: bool, allow_empty: bool, as_json: bool, **chosen: Any
) -> int:
    """Show a job's failed asserts and other errors.

    Errors are failed asserts and checks, misuses of malloc and free, and faults such as an illegal
    address. Those of one source line are shown together, and the earliest come first.

    \b
    Examples:
      hostcall errors train
      hostcall errors train --check    # for CI
    """
    groups = client.errors(job, **chosen)
    jobs = client.ps(job, **chosen)
    (show.as_json if as_json else show.errors)(groups)
    complete = all(found.errors_complete for found in jobs)
    return _conclude("errors", jobs, bool(groups), complete, check, allow_empty)


@click.command(epilog=shared.ABOUT_JOB)
@shared.querying(Client)
@shared.job
@click.option("--address", metavar="ADDRESS", help="Show who allocated the block at this address.")
@flag("--launches", help="Show a row for each launch, and not for each kernel.")
@flag("--sizes", help="Show a histogram of each kernel's allocation sizes.")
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
    """Show how much each kernel has allocated and freed.

    It counts malloc and new inside kernels, and not cudaMalloc. Live blocks are those that have
    not been freed.

    \b
    Examples:
      hostcall allocs train
      hostcall allocs train --address 0x7f2a00000040
    """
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


@click.command(epilog=shared.ABOUT_JOB)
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
    """Show memory that kernels allocated and have not freed.

    Each row is a source line that called malloc or new inside a kernel, with the most bytes first.
    Memory from cudaMalloc is not counted.

    \b
    Examples:
      hostcall leaks train
      hostcall leaks train --since 5m --check
    """
    with progress.showing(_READING_HEAP):
        rows = client.leaks(job, since=since, **chosen)
        jobs = client.ps(job, **chosen)
    (show.as_json if as_json else show.leaks)(rows)
    complete = all(found.heap_complete for found in jobs)
    # With records missing, a block that looks live may have been freed.
    found = bool(rows) and (complete or not check)
    return _conclude("leaks", jobs, found, complete, check, allow_empty)


@click.command(epilog=shared.ABOUT_JOB)
@shared.querying(Client)
@shared.job
@click.option(
    "-n", type=int, default=20, metavar="N", help="How many to show of each job. The default is 20."
)
@click.option("--kernel", metavar="NAME", help="Only the launches of the kernel of this name.")
@shared.as_json
def launches(client: Client, job: str, as_json: bool, **chosen: Any) -> None:
    """Show a job's last launches, and where each was made.

    A launch's state is done, running, queued, failed or unknown. --json has the whole stacks.

    \b
    Example:
      hostcall launches train -n 100
    """
    rows = client.launches(job, **chosen)
    (show.as_json if as_json else show.launches)(rows)
    if not rows and chosen["n"]:
        remark("no such launch is recorded: only `hostcall run` records them, without --no-driver")


@click.command(epilog=shared.ABOUT_JOB)
@shared.querying(Client)
@shared.job
@click.argument("name")
def mark(client: Client, job: str, name: str, **chosen: Any) -> None:
    """Give this moment in a job a name, for --since.

    With `--since NAME`, `tail` and `leaks` then leave out what came before this time mark.

    \b
    Examples:
      hostcall mark train warmed-up
      hostcall leaks train --since warmed-up
    """
    client.mark(job, name, **chosen)


@click.command(epilog=shared.ABOUT_JOB)
@shared.querying(Client)
@shared.job
def rm(client: Client, job: str, **chosen: Any) -> None:
    """Delete all that is stored of a job that has ended.

    \b
    Example:
      hostcall rm train
    """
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
