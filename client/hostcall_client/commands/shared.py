"""The options that several commands take, and the client that they make of them."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Annotated

import typer

from hostcall.errors import HostcallError
from hostcall.text import counted, remark
from hostcall_client.client import Client

Job = Annotated[str, typer.Argument(help="An id, or a name for its newest run.", metavar="JOB")]
Rank = Annotated[int | None, typer.Option(help="Only this rank.")]
Device = Annotated[int | None, typer.Option(help="Only this device.")]
Json = Annotated[bool, typer.Option("--json", help="One JSON object a line.")]
All = Annotated[bool, typer.Option("--all", help="Every user's jobs (root and group hostcall).")]
Since = Annotated[str | None, typer.Option(help="A mark, a duration (90s, 5m, 1h) or a time.")]
Check = Annotated[bool, typer.Option("--check", help="Exit 1 if there are any, 2 if unknown.")]
AllowEmpty = Annotated[
    bool, typer.Option("--allow-empty", help="Let --check pass with nothing instrumented.")
]
Connect = Annotated[
    list[str] | None,
    typer.Option(
        metavar="[KEY@]HOST:PORT",
        envvar="HOSTCALL_CONNECT",
        help="Ask this daemon, or this home's. Repeat it to merge several.",
    ),
]


@contextlib.contextmanager
def asking(connect: list[str] | None, all_users: bool = False) -> Iterator[Client]:
    """A daemon that cannot be reached does not hide the others' answers, but fails the command."""
    missed: set[str] = set()

    def note(error: HostcallError) -> None:
        if str(error) not in missed:
            missed.add(str(error))
            remark(str(error))

    with Client(connect=connect or (), all_users=all_users, on_error=note) as client:
        yield client
    if missed:
        raise HostcallError(f"the answer is not whole, after {counted(len(missed), 'failure')}")
