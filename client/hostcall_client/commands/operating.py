"""The commands about the daemon and the machine."""

from __future__ import annotations

import os
from pathlib import Path

import click

from hostcall.errors import HostcallError
from hostcall.text import one_line, remark
from hostcall.wire import launcher, remote
from hostcall_client.client import Client
from hostcall_client.commands import shared
from hostcall_client.render import show


@click.command(add_help_option=False, context_settings=shared.PASSING)
@click.pass_context
def serve(context: click.Context) -> None:
    """Run the daemon in the foreground."""
    command = launcher.daemon_command(*context.args)
    os.execv(command[0], command)


@click.command()
@shared.flag("--user", help="For your own systemd, not root's.")
@click.option("--root", type=click.Path(path_type=Path), default="/", help="Write under this.")
def install(user: bool, root: Path) -> None:
    """Write the systemd units and sample settings."""
    from hostcall_client.machine import install

    show.write(map(one_line, install.write(user, root)))
    remark(f"now run: {install.USER_STEPS if user else install.SYSTEM_STEPS}")


@click.command()
@click.argument("file", type=click.Path(path_type=Path), required=False)
def key(file: Path | None) -> None:
    """Print a public key, for --connect.

    FILE has its secret, and is made if it is not there. The default is your own.
    """
    show.write([remote.public_key(remote.ensure_secret(file or remote.own_key_file())).hex()])


@click.command()
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"], case_sensitive=False))
@click.pass_context
def completion(context: click.Context, shell: str) -> None:
    """Print a script that completes commands and jobs.

    For bash, put this in ~/.bashrc: eval "$(hostcall completion bash)"
    """
    from click.shell_completion import shell_complete

    root = context.find_root().command
    shell_complete(root, {}, "hostcall", "_HOSTCALL_COMPLETE", f"{shell}_source")


@click.command()
def demo() -> None:
    """Run a job that prints, leaks and asserts."""
    from hostcall_client.machine.demo import run

    run()


@click.command()
@shared.as_json
def doctor(as_json: bool) -> None:
    """Say what this machine has, and try a round trip."""
    from hostcall_client.machine.doctor import examine

    findings, trouble = examine()
    if as_json:
        show.as_json([findings])
    else:
        show.facts({name.replace("_", " "): value for name, value in findings.items()})
    if trouble:
        raise HostcallError(trouble)


@click.command()
@shared.as_json
@shared.connect
def status(as_json: bool, connect: tuple[str, ...]) -> None:
    """Show the daemon's state."""
    with shared.asking(Client, connect) as client:
        state = client.status()
        show.as_json([state]) if as_json else show.status(state)
    for problem in state.problems:
        remark(problem)


@click.command()
@click.option("--lines", "-n", "n", type=click.IntRange(0), default=100, help="The last N entries.")
@shared.as_json
@shared.connect
def logs(n: int, as_json: bool, connect: tuple[str, ...]) -> None:
    """Show the daemon's own log."""
    with shared.asking(Client, connect) as client:
        (show.as_json if as_json else show.log_entries)(client.logs(n))
