"""The commands about errors and memory. Their further keywords are `rank` and `device`.

They show every kind of memory, and --check judges the heap, unless --memory is given."""

from collections.abc import Sequence
from typing import Any

import click

from hostcall.diagnosis.coverage import Coverage, were_watched
from hostcall.errors import HostcallError
from hostcall.facts.run import Run
from hostcall.views import flat_rows
from hostcall.wire.queries import memory_kinds
from hostcall.wording.text import counted, remark
from hostcall_client import checks, progress
from hostcall_client.client import Client, daemons_of
from hostcall_client.commands import shared
from hostcall_client.commands.shared import flag
from hostcall_client.render import show

_READING = "reading the memory's records"
_KINDS = (
    "Show one kind alone. heap: malloc and new in kernels. driver: cudaMalloc and other driver "
    "allocations. pool: torch's tensors and CuPy's arrays."
)


@click.command(epilog=shared.ABOUT_JOB)
@shared.querying
@shared.job
@shared.memory(
    "With driver, pool or all, --check also judges the host's errors: a cudaFree that failed, and "
    "running out of memory. With heap they are not shown."
)
@shared.check
@shared.allow_empty
@shared.as_json
def errors(
    client: Client,
    job: str,
    memory: str | None,
    check: bool,
    allow_empty: bool,
    as_json: bool,
    **chosen: Any,
) -> int:
    """Show a job's failed asserts and other errors.

    Errors are failed asserts and checks, misuses of malloc and free, and faults such as an illegal
    address. Those of one source line are shown together, and the earliest come first.

    \b
    Examples:
      hostcall errors train
      hostcall errors train --check    # for CI
    """
    run = daemons_of(client).run(job, **chosen)
    rows = flat_rows.chosen_failures(run, memory)
    judged = flat_rows.chosen_failures(run, memory or "heap")
    show.as_json(flat_rows.of_failures(run, memory)) if as_json else show.errors(run, rows)
    if check and (others := len(rows) - len(judged)):
        remark(f"--check judges {counted(others, 'error')} of the host's only with --memory driver")
    result = checks.Check(
        found=bool(judged),
        complete=all(found.errors_complete for found in run.infos),
        instrumented=were_watched(run.infos),
        allow_empty=allow_empty,
    )
    result.instrumented |= bool(rows) and not check
    if memory not in (None, "heap"):
        result.unwatched = Coverage(run).gap(["driver"])
        result.instrumented = True
    return _conclude("errors", result, check, None if rows else "no errors")


@click.command(epilog=shared.ABOUT_JOB)
@shared.querying
@shared.job
@shared.memory(_KINDS)
@click.option("--address", metavar="ADDRESS", help="Show who allocated the block at this address.")
@flag("--launches", help="Show a row of the heap for each launch, and not for each kernel.")
@flag("--sizes", help="Show a histogram of each row's allocation sizes.")
@shared.as_json
def allocs(
    client: Client,
    job: str,
    memory: str | None,
    address: str | None,
    launches: bool,
    sizes: bool,
    as_json: bool,
    **chosen: Any,
) -> None:
    """Show what each kernel and line has allocated and freed.

    A kernel's row counts its malloc and new, and a line's row counts cudaMalloc, tensors or arrays.
    Live blocks are those that have not been freed.

    \b
    Examples:
      hostcall allocs train
      hostcall allocs train --address 0x7f2a00000040
    """
    if launches + sizes + (address is not None) > 1:
        raise ValueError("choose one of --launches, --sizes and --address")
    wanted = None if address is None else _address(address)
    if wanted is not None:
        if blocks := client.blocks_at(job, wanted, memory=memory, **chosen):
            return show.as_json(blocks) if as_json else show.blocks(blocks, wanted)
        others = client.blocks_at(job, wanted, freed=True, **chosen)
        facts = [f"{row.holding(wanted)} (--memory {row.memory})" for row in others[:1]]
        raise HostcallError(": ".join([f"no live block holds {wanted:#x}", *facts]))
    with progress.showing(_READING):
        rows = client.allocs(job, launches=launches, memory=memory, **chosen)
        run = daemons_of(client).run(job, **chosen)  # last, since reading may have found damage
    (show.as_json if as_json else show.sizes if sizes else show.allocs)(rows)
    shown = memory_kinds.checked(memory, launches)
    _conclude_memory("allocations", rows, run, _check(run, memory), shown, as_json)


@click.command(epilog=shared.ABOUT_JOB)
@shared.querying
@shared.job
@shared.memory(f"{_KINDS} Without it, --check judges the heap. In a pool, only growth fails it.")
@shared.since
@shared.check
@shared.allow_empty
@shared.as_json
def leaks(
    client: Client,
    job: str,
    memory: str | None,
    since: str | None,
    check: bool,
    allow_empty: bool,
    as_json: bool,
    **chosen: Any,
) -> int:
    """Show memory that was allocated and has not been freed.

    Each row is a source line, with the most bytes first: malloc or new in a kernel, a driver
    allocation, or what makes a tensor or an array. A trend of `growing` is the mark of a leak.

    \b
    Examples:
      hostcall leaks train
      hostcall leaks train --memory all --since 5m --check
    """
    with progress.showing(_READING):
        rows = client.leaks(job, since=since, memory=memory, **chosen)
        run = daemons_of(client).run(job, **chosen)  # last, since reading may have found damage
    (show.as_json if as_json else show.leaks)(rows)
    judged = memory_kinds.judged(memory)
    result = _check(run, memory)
    result.allow_empty = allow_empty
    # With records missing, a block that looks live may have been freed.
    result.found = any(
        checks.is_leak(row) and (result.complete or row.memory != "heap")
        for row in rows
        if row.memory in judged
    )
    status = _conclude_memory("leaks", rows, run, result, memory, as_json, check)
    if check and rows and not status:
        remark(f"--check finds no leak {Coverage(run).covered(judged)}")
    return status


def _check(run: Run, memory: str | None) -> checks.Check:
    kinds, coverage = memory_kinds.judged(memory), Coverage(run)
    return checks.Check(
        complete="heap" not in kinds or all(job.heap_complete for job in coverage.jobs),
        unwatched=coverage.gap(kinds),
        instrumented=any(map(coverage.is_tracked, kinds)),
    )


def _conclude_memory(
    what: str,
    rows: Sequence[object],
    run: Run,
    result: checks.Check,
    shown: str | None,
    as_json: bool,
    check: bool = False,
) -> int:
    kinds, coverage = memory_kinds.shown(shown), Coverage(run)
    if not as_json and kinds != ("heap",):
        show.holdings(run, coverage.apart())
    if not check and any(map(coverage.is_tracked, kinds)):
        result.instrumented = True
    if rows or result.incomplete_reason():
        for fact in coverage.others(kinds):
            if fact != result.incomplete_reason():
                remark(fact)
    return _conclude(what, result, check, None if rows else f"no {what} {coverage.covered(kinds)}")


def _conclude(what: str, result: checks.Check, check: bool, if_empty: str | None) -> int:
    """Remarks on a report that is empty or may lack rows, and returns the exit status."""
    if check and result.status() == checks.UNKNOWN:
        raise HostcallError(result.cannot_tell(f"there are {what}"))
    if said := result.incomplete_reason() or if_empty:
        remark(said)
    return result.status() if check else 0


def _address(given: str) -> int:
    try:
        if 0 <= (address := int(given, 0)) < 2**63:
            return address
    except ValueError:
        pass
    raise ValueError(f"--address takes a number such as 0x7f2a00000040, not {given!r}")
