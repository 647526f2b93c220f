"""The commands that serve a program which was not written for hostcall."""

from __future__ import annotations

import dataclasses
import sys
from typing import Any

import click

from hostcall.errors import HostcallError
from hostcall.options import HEAPS, Options
from hostcall.text import as_stored, parse_size, remark
from hostcall_client import checks
from hostcall_client.commands import shared
from hostcall_client.commands.shared import flag


def _size(_: click.Context, option: click.Parameter, given: str | None) -> int | None:
    try:
        return None if given is None else parse_size(given)
    except ValueError as error:
        raise ValueError(f"{option.opts[0]} {error}, not {given!r}") from None


@click.command(context_settings={"allow_interspersed_args": False})
@click.argument("command", nargs=-1, required=True, type=click.Path())
@click.option("--name", help="Default: the script's.")
@flag("--check", help="Exit 1 on an error or a leak, 2 if unknown.")
@flag("--no-leaks", help="Let --check look at errors alone.")
@shared.allow_empty
@flag("--asserts", help="Compile asserts that would be left out.")
@flag("--quiet", help="No echo, and no closing line.")
@click.option("--label", "labels", multiple=True, metavar="KEY=VALUE", help="Repeatable.")
@click.option("--echo/--no-echo", default=None, help="Device lines on standard output.")
@click.option("--ring-bytes", callback=_size, metavar="SIZE", help="Of each ring (32 MiB).")
@click.option("--on-full", type=str.lower, metavar="[wait|drop]", help="When the print ring is.")
@click.option("--patience", type=float, metavar="SECONDS", help="For any wait (10).")
@click.option("--heap", type=str.lower, metavar=f"[{'|'.join(HEAPS)}]", help="Whose malloc it is.")
@click.option("--heap-limit", callback=_size, metavar="SIZE", help="The most that it may take.")
@click.option("--heap-reserve", callback=_size, metavar="SIZE", help="Backed at once.")
@click.option("--boundscheck/--no-boundscheck", default=None, help="For hc::span.")
def run(
    command: tuple[str, ...],
    name: str | None,
    check: bool,
    no_leaks: bool,
    allow_empty: bool,
    asserts: bool,
    quiet: bool,
    labels: tuple[str, ...],
    **given: Any,
) -> None:
    """Serve the kernels of an unchanged program."""
    from hostcall.core import identity
    from hostcall.wire import runs
    from hostcall_client.run import supervisor

    chosen: dict[str, Any] = {"echo": not quiet} | {k: v for k, v in given.items() if v is not None}
    options = dataclasses.asdict(Options(**chosen))
    if bad := [label for label in labels if "=" not in label]:
        raise ValueError(f"--label takes KEY=VALUE, not {bad[0]!r}")
    name = as_stored(supervisor.default_name(command) if name is None else name)
    labelled = identity.stored_labels(dict(label.split("=", 1) for label in labels))
    identity.check(name, labelled)
    tokens = [*identity.under()[-7:], identity.process()]
    settings = runs.Settings(identity.new_run(), name, tokens, asserts, labelled, options)
    status, events = supervisor.execute(command, settings)

    from hostcall_client.run.verdict import Verdict

    verdict = Verdict(settings, events)
    verdict.warn()
    try:
        verdict.gather(check and not no_leaks)
    except HostcallError as error:
        remark(f"cannot read the run's records: {error}")
        return supervisor.exit_as(status or (checks.UNKNOWN if check else 0))
    found = verdict.check(not no_leaks, allow_empty) if check else 0
    if not quiet:
        remark(verdict.summary())
    supervisor.exit_as(status or found)


@click.command(add_help_option=False, context_settings=shared.PASSING)
def nvcc() -> None:
    """Compile as nvcc does, for `hostcall run` to serve."""
    from hostcall.nvcc import wrapper

    # As they were given, since the parser drops a `--`.
    sys.exit(wrapper.main(sys.argv[sys.argv.index("nvcc") + 1 :]))
