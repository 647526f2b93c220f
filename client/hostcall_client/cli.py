"""The `hostcall` command. Errors become exit statuses in `main`."""

from __future__ import annotations

import gc
import sys

import click

import hostcall
from hostcall.errors import HostcallError
from hostcall.text import remark
from hostcall_client.commands import operating, queries, running, viewing


class _InOrder(click.Group):
    def list_commands(self, context: click.Context) -> list[str]:
        return list(self.commands)


@click.group(cls=_InOrder, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(hostcall.__version__, message="hostcall %(version)s")
def app() -> None:
    """Host services for GPU kernels: printf, exceptions and heap books."""


for command in (
    *(operating.demo, running.run, running.nvcc, queries.ps, queries.tail, queries.errors),
    *(queries.allocs, queries.leaks, queries.where, queries.mark, queries.rm, viewing.top),
    *(viewing.export, operating.status, operating.logs, operating.doctor, operating.serve),
    *(operating.install, operating.key, operating.completion),
):
    app.add_command(command)


def main() -> None:
    gc.freeze()  # or the collections at exit walk all that was imported
    try:
        app(prog_name="hostcall")
    except (HostcallError, ValueError, OSError) as error:
        remark(str(error))
        sys.exit(2)
