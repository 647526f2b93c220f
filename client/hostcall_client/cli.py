"""The `hostcall` command. Errors become exit statuses in `main`."""

from __future__ import annotations

import sys
from typing import Annotated

import typer

import hostcall
from hostcall.errors import HostcallError
from hostcall.text import remark
from hostcall_client import views
from hostcall_client.commands import operating, queries, running, viewing

app = typer.Typer(
    help="Host services for GPU kernels: printf, exceptions and heap books.",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _print_version(asked: bool) -> None:
    if asked:
        views.write([f"hostcall {hostcall.__version__}"])
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Show the version.")
    ] = False,
) -> None:
    pass


for command in (
    *(operating.demo, queries.ps, queries.tail, queries.errors, queries.allocs, queries.leaks),
    *(queries.where, queries.mark, queries.rm, viewing.top, viewing.export),
    *(operating.status, operating.logs, operating.doctor, operating.install, operating.key),
):
    app.command()(command)
app.command(context_settings={"allow_interspersed_args": False})(running.run)
for passing in (running.nvcc, operating.serve):  # whose flags and help are another program's
    unparsed = {"allow_extra_args": True, "ignore_unknown_options": True}
    app.command(add_help_option=False, context_settings=unparsed)(passing)


def main() -> None:
    try:
        app(prog_name="hostcall")
    except (HostcallError, ValueError, OSError) as error:
        remark(str(error))
        sys.exit(2)
