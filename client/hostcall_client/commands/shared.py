"""What several commands take, and the client that they make of it."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import click

from hostcall.errors import HostcallError
from hostcall.wire.queries.memory_kinds import CHOICES
from hostcall.wording.text import counted, printable, remark

if TYPE_CHECKING:  # `run` starts its program without it
    from hostcall_client.client import Client

Function = Callable[..., Any]
# For a command whose flags and help are another program's.
PASSING = {"allow_extra_args": True, "ignore_unknown_options": True}
ABOUT_JOB = (
    "JOB is an id or a name from `hostcall ps`. A name means the newest run of that name: all the "
    "jobs of one launch of a program, such as the ranks of torchrun."
)


def flag(name: str, *names: str, help: str) -> Callable[[Function], Function]:
    return click.option(name, *names, is_flag=True, help=help)


def _complete_job(_context: click.Context, _parameter: click.Parameter, typed: str) -> list[str]:
    from hostcall_client.client import Client

    with contextlib.suppress(HostcallError), Client(timeout=2.0) as client:
        jobs = client.ps()
        # Ids only once they are begun, since there are so many.
        words = dict.fromkeys([*(job.name for job in jobs), *(job.id for job in jobs if typed)])
        plain = (word for word in words if printable(word) == word and word.isprintable())
        return [word for word in plain if word.startswith(typed) and not _SHELLS_OWN & {*word}]
    return []


_SHELLS_OWN = set(" \"'\\$`;&|<>(){}*?!#~,")  # which completion would put on the line unquoted

job = click.argument("job", shell_complete=_complete_job)
optional_job = click.argument("job", required=False, shell_complete=_complete_job)
as_json = flag("--json", "as_json", help="Print JSON for programs to read, one object a line.")
since = click.option(
    "--since",
    metavar="WHEN",
    help="Leave out what came before WHEN: a time ago (90s, 5m, 1h), a time (14:00, "
    "2026-01-31T14:00), or a name that was given to `hostcall mark`.",
)
check = flag(
    "--check",
    help="Exit with 1 if any are found, and with 2 if that cannot be known, because records are "
    "missing or no kernel was watched.",
)
allow_empty = flag("--allow-empty", help="Let --check pass even if no kernel was watched.")
all_users = flag(
    "--all", "all_users", help="Include other users' jobs. For root and the group hostcall."
)
connect = click.option(
    "--connect",
    multiple=True,
    metavar="[KEY@]HOST:PORT",
    envvar="HOSTCALL_CONNECT",
    help="Ask the daemon at this address, or the one that keeps this directory, in place of the "
    "usual one. Repeat it to merge the answers of several.",
)


def memory(help: str) -> Callable[[Function], Function]:
    return click.option("--memory", type=click.Choice(CHOICES, case_sensitive=False), help=help)


def querying(function: Function) -> Function:
    """Adds the options that choose daemons and jobs. The command gets a client as its first
    argument and `rank` and `device` as keywords, and it returns the exit status."""

    @click.option("--rank", type=int, metavar="N", help="Only the run's jobs of this rank.")
    @click.option("--device", type=int, metavar="N", help="Only the run's jobs on this GPU.")
    @all_users
    @connect
    @functools.wraps(function)
    def command(connect: tuple[str, ...], all_users: bool, **arguments: Any) -> None:
        with asking(connect, all_users, arguments.get("check", False)) as client:
            status = function(client, **arguments)
        sys.exit(status)

    return command


@contextlib.contextmanager
def asking(
    connect: tuple[str, ...], all_users: bool = False, check: bool = False
) -> Iterator[Client]:
    """Connects for the length of a command. A daemon that cannot be reached does not hide the
    others' answers, but fails the command."""
    from hostcall_client.client import Client

    missed: set[str] = set()

    def note(error: HostcallError) -> None:
        if str(error) not in missed:
            missed.add(str(error))
            remark(str(error))

    try:
        with Client(connect=connect, all_users=all_users, on_error=note) as client:
            yield client
    except BrokenPipeError:  # the reader has all it wants, as `head` has
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(int(check))  # which had rows to show
    except KeyboardInterrupt:
        sys.exit(130)
    if missed:
        raise HostcallError(f"the answer is not whole, after {counted(len(missed), 'failure')}")
