"""The `hostcall` command. Errors become exit statuses in `main`."""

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

# The help's sections, with the module of commands/ that has each command.
_SECTIONS = {
    "Find what went wrong": {
        "run": "running",
        **dict.fromkeys(("why", "where"), "diagnosing"),
        **dict.fromkeys(("errors", "leaks"), "findings"),
    },
    "Look closer": {
        **dict.fromkeys(("tail", "launches"), "queries"),
        "allocs": "findings",
        "replay": "replaying",
        **dict.fromkeys(("top", "export"), "viewing"),
    },
    "Manage jobs": dict.fromkeys(("ps", "mark", "rm"), "queries"),
    "Build with hostcall": dict.fromkeys(("nvcc", "include"), "running"),
    "Set up": dict.fromkeys(("demo", "doctor", "completion"), "operating"),
    "Operate the daemon": dict.fromkeys(("status", "logs", "serve", "install", "key"), "operating"),
}
_MODULES = {name: module for section in _SECTIONS.values() for name, module in section.items()}
_NAME_WIDTH = max(map(len, _MODULES))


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

    def format_commands(self, context: click.Context, formatter: click.HelpFormatter) -> None:
        self.get_command(context, "")  # which loads them all
        for title, names in _SECTIONS.items():
            rows = [(name, self.commands[name].get_short_help_str(80)) for name in names]
            with formatter.section(title):
                formatter.write_dl([(name.ljust(_NAME_WIDTH), summary) for name, summary in rows])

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
    """Find out why a GPU program failed, hung or leaked memory, and see what its kernels print.

    Start the program with `run`, and then ask `why`. Each process's use of a GPU is a job, which
    the commands can ask about while it runs and afterwards. `hostcall COMMAND --help` says more.

    \b
    Examples:
      hostcall run -- python train.py    # watch a program, with no rebuild
      hostcall why train                 # see what went wrong, and where
      hostcall tail train                # read what its kernels printed
      hostcall demo                      # try it, with or without a GPU
    """


def main() -> None:
    gc.freeze()  # or the collections at exit walk all that was imported
    streams.discard_closed_output()
    try:
        app(prog_name="hostcall")
    except (HostcallError, ValueError, OSError) as error:
        remark(str(error))
        sys.exit(2)
