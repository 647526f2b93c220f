"""The commands for people who would rather look than read."""

import os
import sys
from typing import Any

import click

from hostcall.errors import HostcallError
from hostcall_client.client import Client
from hostcall_client.commands import shared


@click.command()
@shared.all_users
@shared.connect
def top(all_users: bool, connect: tuple[str, ...]) -> None:
    """Watch jobs live: their output, errors and memory.

    It fills the terminal. The arrow keys choose a job, / filters its output, and q quits.

    \b
    Example:
      hostcall top
    """
    # Textual reads keys from the first and draws on the last.
    if not all(map(os.isatty, (0, 1, 2))) or os.environ.get("TERM") == "dumb":
        raise HostcallError("top needs a terminal: `hostcall ps` lists the jobs without one")
    from hostcall_client.top.app import Top

    app = Top(connect, all_users)
    app.run(mouse=False)  # so that the terminal's own selection goes on working
    if app.return_code:
        sys.exit(2)


@click.command(epilog=shared.ABOUT_JOB)
@shared.querying
@shared.job
@click.option(
    "--format",
    type=click.Choice(["home", "trace", "html", "speedscope"], case_sensitive=False),
    required=True,
    help="html: one page with the errors, the leaks and a plot of memory. trace: a timeline for "
    "ui.perfetto.dev. speedscope: flame graphs of live memory, for speedscope.app. home: a "
    "directory with the whole job, which hostcall reads on any machine.",
)
@click.option(
    "--output", "-o", type=click.Path(), required=True, help="The file, or new directory, to write."
)
def export(client: Client, job: str, format: str, output: str, **chosen: Any) -> None:
    """Save a job as a page, a timeline, a graph or a copy.

    \b
    Examples:
      hostcall export train --format html -o train.html
      hostcall export train --format home -o copy
      hostcall tail train --connect copy
    """
    client.export(job, format, output, **chosen)
