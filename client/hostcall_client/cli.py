"""The `hostcall` command. Errors become exit statuses in `main`."""

from __future__ import annotations

import contextlib
import gc
import sys
from collections.abc import Iterator
from typing import Any

import click

import hostcall
from hostcall.core import streams
from hostcall.errors import HostcallError
from hostcall.text import one_line, remark
from hostcall_client.commands import diagnosing, operating, queries, running, viewing


class _Commands(click.Group):
    """Lists the commands in our order, and escapes what usage errors repeat of the arguments."""

    def list_commands(self, context: click.Context) -> list[str]:
        return list(self.commands)

    def parse_args(self, context: click.Context, arguments: list[str]) -> list[str]:
        # With no arguments, the error's message is the help.
        with _escaping_usage_errors() if arguments else contextlib.nullcontext():
            return super().parse_args(context, arguments)

    def invoke(self, context: click.Context) -> Any:
        with _escaping_usage_errors():
            return super().invoke(context)


@contextlib.contextmanager
def _escaping_usage_errors() -> Iterator[None]:
    try:
        yield
    except click.ClickException as error:
        error.message = one_line(error.message)  # type: ignore[misc]
        raise


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(hostcall.__version__, message="hostcall %(version)s")
def app() -> None:
    """See what GPU kernels print, where they fail, and what memory they leak.

    hostcall instruments a program's kernels, so that their printf, assert, malloc and free go to a
    daemon, which stores them. Each process's use of a GPU is a job, which these commands can ask
    about while it runs and afterwards. `hostcall COMMAND --help` says more about each.

    \b
    Examples:
      hostcall demo                      # try it, with or without a GPU
      hostcall run -- python train.py    # instrument a program
      hostcall tail train                # read what its kernels printed
      hostcall why train                 # see what went wrong, and where
    """


for command in (
    *(
        operating.demo,
        running.run,
        running.nvcc,
        diagnosing.why,
        queries.ps,
        queries.tail,
        queries.errors,
    ),
    *(queries.launches, queries.allocs, queries.leaks, diagnosing.where, queries.mark, queries.rm),
    viewing.top,
    *(viewing.export, operating.status, operating.logs, operating.doctor, operating.serve),
    *(operating.install, operating.key, operating.completion),
):
    app.add_command(command)


def main() -> None:
    gc.freeze()  # or the collections at exit walk all that was imported
    streams.discard_closed_output()
    try:
        app(prog_name="hostcall")
    except (HostcallError, ValueError, OSError) as error:
        remark(str(error))
        sys.exit(2)
