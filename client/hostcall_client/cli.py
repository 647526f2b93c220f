"""The `hostcall` command. Errors become exit statuses in `main`."""

from __future__ import annotations

import contextlib
import gc
import importlib
import sys
from collections.abc import Iterator
from typing import Any

import click

import hostcall
from hostcall.errors import HostcallError
from hostcall.system import streams
from hostcall.wording.text import one_line, remark

# In the order of the help, with the module of commands/ that has each.
_MODULES = {
    "demo": "operating",
    **dict.fromkeys(("run", "nvcc", "include"), "running"),
    "why": "diagnosing",
    **dict.fromkeys(("ps", "tail"), "queries"),
    "errors": "findings",
    "launches": "queries",
    **dict.fromkeys(("allocs", "leaks"), "findings"),
    "where": "diagnosing",
    **dict.fromkeys(("mark", "rm"), "queries"),
    **dict.fromkeys(("top", "export"), "viewing"),
    **dict.fromkeys(("status", "logs", "doctor", "serve", "install", "key"), "operating"),
    "completion": "operating",
}


class _Commands(click.Group):
    """Loads a command when it is needed, and escapes what usage errors repeat of the arguments."""

    def list_commands(self, context: click.Context) -> list[str]:
        return list(_MODULES)

    def get_command(self, context: click.Context, name: str) -> click.Command | None:
        # All of them for a name that is wrong, so that the error can suggest one.
        for each in [name] if name in _MODULES else _MODULES:
            module = importlib.import_module(f"hostcall_client.commands.{_MODULES[each]}")
            self.add_command(getattr(module, each))
        return super().get_command(context, name)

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


def main() -> None:
    gc.freeze()  # or the collections at exit walk all that was imported
    streams.discard_closed_output()
    try:
        app(prog_name="hostcall")
    except (HostcallError, ValueError, OSError) as error:
        remark(str(error))
        sys.exit(2)
