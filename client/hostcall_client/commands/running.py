"""The commands that serve a program which was not written for hostcall."""

from __future__ import annotations

import dataclasses
import sys
from typing import Annotated

import typer

from hostcall import identity
from hostcall.errors import HostcallError
from hostcall.options import Options
from hostcall.text import parse_size, remark
from hostcall.wire import runs
from hostcall_client.commands.shared import AllowEmpty


def run(
    command: Annotated[list[str], typer.Argument(metavar="-- COMMAND...", show_default=False)],
    name: Annotated[str | None, typer.Option(help="Default: the script's.")] = None,
    check: Annotated[
        bool, typer.Option("--check", help="Exit 1 on an error or a leak, 2 if unknown.")
    ] = False,
    leaks: Annotated[bool, typer.Option(help="Whether --check looks for leaks.")] = True,
    allow_empty: AllowEmpty = False,
    asserts: Annotated[
        bool, typer.Option("--asserts", help="Compile asserts that would be left out.")
    ] = False,
    quiet: Annotated[bool, typer.Option("--quiet", help="No echo, and no closing line.")] = False,
    echo: Annotated[bool | None, typer.Option(help="Device lines on standard output.")] = None,
    label: Annotated[
        list[str] | None, typer.Option(metavar="KEY=VALUE", help="Repeatable.")
    ] = None,
    ring_bytes: Annotated[str, typer.Option(metavar="SIZE", help="Of each ring.")] = "32MiB",
    on_full: Annotated[str, typer.Option(help="wait or drop.")] = Options.on_full,
    patience: Annotated[float, typer.Option(help="Seconds, for any wait.")] = Options.patience,
    heap: Annotated[str, typer.Option(help="device, cuda or host.")] = Options.heap,
    heap_limit: Annotated[str | None, typer.Option(metavar="SIZE", help="Of the heap.")] = None,
    heap_reserve: Annotated[str, typer.Option(metavar="SIZE", help="Backed at once.")] = "0",
    boundscheck: Annotated[bool, typer.Option(help="For hc::span.")] = True,
) -> None:
    """Serve the kernels of an unchanged program, in all its processes."""
    from hostcall_client import run

    options = Options(
        not quiet if echo is None else echo,
        _size("--ring-bytes", ring_bytes),
        on_full.lower(),
        patience,
        heap.lower(),
        None if heap_limit is None else _size("--heap-limit", heap_limit),
        _size("--heap-reserve", heap_reserve),
        boundscheck,
    )
    if bad := [given for given in label or () if "=" not in given]:
        raise ValueError(f"--label takes KEY=VALUE, not {bad[0]!r}")
    labels = dict(given.split("=", 1) for given in label or ())
    name = run.default_name(command) if name is None else name
    identity.check(name, labels)
    settings = runs.Settings(identity.run(), name, "", asserts, labels, dataclasses.asdict(options))
    status, events = run.execute(command, settings)

    from hostcall_client.verdict import Verdict

    verdict = Verdict(settings, events)
    verdict.warn()
    try:
        verdict.gather(check and leaks)
    except HostcallError as error:
        remark(f"cannot read the run's records: {error}")
        return run.leave_as(status or 2 * check)
    found = verdict.check(leaks, allow_empty) if check else 0
    if not quiet:
        remark(verdict.coverage())
    run.leave_as(status or found)


def nvcc() -> None:
    """Compile as nvcc does, for a program that `hostcall run` can serve."""
    from hostcall.nvcc import wrapper

    # As they were given, since the parser drops a `--`.
    sys.exit(wrapper.main(sys.argv[sys.argv.index("nvcc") + 1 :]))


def _size(flag: str, given: str) -> int:
    try:
        return parse_size(given)
    except ValueError as error:
        raise ValueError(f"{flag} {error}, not {given!r}") from None
