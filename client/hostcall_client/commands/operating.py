"""The commands about the daemon and the machine."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Annotated

import typer

from hostcall.errors import HostcallError
from hostcall.text import remark
from hostcall.wire import launcher, remote
from hostcall_client import views
from hostcall_client.commands.shared import Connect, Json, asking


def serve(context: typer.Context) -> None:
    """Run the daemon in the foreground."""
    command = launcher.daemon_command(*context.args)
    os.execv(command[0], command)


def install(
    user: Annotated[bool, typer.Option("--user", help="For your own systemd, not root's.")] = False,
    root: Annotated[Path, typer.Option(help="Write under this directory.")] = Path("/"),
) -> None:
    """Write the systemd units and a sample configuration."""
    from hostcall_client import install

    views.write(install.write(user, root))
    remark(f"now run: {install.USER_STEPS if user else install.SYSTEM_STEPS}")


def key(
    file: Annotated[Path | None, typer.Argument(help="Default: the one --connect uses.")] = None,
) -> None:
    """Print the public key of a key file, which is made if there is none."""
    views.write([remote.public_key(remote.ensure_secret(file or remote.own_key_file())).hex()])


def demo() -> None:
    """Run a job that prints, leaks and asserts, then show the three reports."""
    from hostcall_client.demo import run

    run()


def doctor(as_json: Json = False) -> None:
    """Say what this machine has, and try a round trip."""
    from hostcall_client.doctor import examine

    findings, trouble = examine()
    if as_json:
        views.as_json([findings])
    else:
        views.facts({name.replace("_", " "): value for name, value in findings.items()})
    if trouble:
        raise HostcallError(trouble)


def status(as_json: Json = False, connect: Connect = None) -> None:
    """Show the daemon's state."""
    with asking(connect) as client:
        state = client.status()
    views.as_json([state]) if as_json else views.status(state)
    for problem in state.problems:
        remark(problem)


def logs(
    n: Annotated[int, typer.Option("--lines", "-n", min=0, help="The last N entries.")] = 100,
    as_json: Json = False,
    connect: Connect = None,
) -> None:
    """Show the daemon's own log."""
    with asking(connect) as client:
        (views.as_json if as_json else views.log_entries)(client.logs(n))
