"""The commands about the daemon and the machine."""

import os
from pathlib import Path

import click

from hostcall.errors import HostcallError
from hostcall.wire.homes import launcher
from hostcall.wire.queries import remote
from hostcall.wording.text import one_line, remark
from hostcall_client.commands import shared
from hostcall_client.render import show


@click.command(add_help_option=False, context_settings=shared.PASSING)
@click.pass_context
def serve(context: click.Context) -> None:
    """Run the daemon in the foreground."""
    command = launcher.daemon_command(*context.args)
    os.execv(command[0], command)


@click.command()
@shared.flag("--user", help="Install a service for yourself alone, which needs no root.")
@click.option(
    "--root",
    type=click.Path(path_type=Path),
    default="/",
    help="Write the files under this directory in place of /, as for a package.",
)
def install(user: bool, root: Path) -> None:
    """Set up the daemon as a systemd service.

    It writes the units and a sample settings file, and says how to start the service. This is
    optional: with no service, a daemon starts whenever one is needed.

    \b
    Example:
      hostcall install --user
    """
    from hostcall_client.machine import install

    show.write(map(one_line, install.write(user, root)))
    remark(f"now run: {install.USER_STEPS if user else install.SYSTEM_STEPS}")


@click.command()
@click.argument("file", type=click.Path(path_type=Path), required=False)
def key(file: Path | None) -> None:
    """Print a public key, for access between machines.

    A daemon answers `--connect` from another machine only if it has been given that user's public
    key. FILE holds the secret key, and is made if it is missing. The default is your own key.

    \b
    Example:
      hostcall key
    """
    show.write([remote.public_key(remote.ensure_secret(file or remote.own_key_file())).hex()])


@click.command()
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"], case_sensitive=False))
@click.pass_context
def completion(context: click.Context, shell: str) -> None:
    """Print a script for tab completion in your shell.

    It completes commands, options and jobs. Load it from the shell's startup file.

    \b
    Example:
      eval "$(hostcall completion bash)"    # in ~/.bashrc
    """
    from click.shell_completion import shell_complete

    root = context.find_root().command
    shell_complete(root, {}, "hostcall", "_HOSTCALL_COMPLETE", f"{shell}_source")


@click.command()
def demo() -> None:
    """Try hostcall on a small built-in program.

    Its kernels print, leak memory and fail an assert on purpose, and the three reports are shown.
    Without a GPU they run on the CPU. With one, a CuPy program follows that leaks, stands still
    for a few seconds, and reads an illegal address, which the system's log will show as an Xid.

    \b
    Example:
      hostcall demo
    """
    from hostcall_client.machine.demo import run

    run()


@click.command()
@shared.as_json
def doctor(as_json: bool) -> None:
    """Check that hostcall works on this machine.

    It shows the GPU driver, compiler and daemon that hostcall would use, runs a kernel that prints
    one line, and reads that line back. It exits with 2 if any of that fails. On a GPU it also tries
    `hostcall run` on a harmless program, and says which of its answers this machine allows.

    \b
    Example:
      hostcall doctor
    """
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
    """Show the daemon's version, jobs and disk use.

    \b
    Example:
      hostcall status
    """
    with shared.asking(connect) as client:
        state = client.status()
        show.as_json([state]) if as_json else show.status(state)
    for problem in state.problems:
        remark(problem)


@click.command()
@click.option(
    "--lines",
    "-n",
    "n",
    type=click.IntRange(0),
    default=100,
    help="Show the last N entries.",
    metavar="N",
    show_default=True,
)
@shared.as_json
@shared.connect
def logs(n: int, as_json: bool, connect: tuple[str, ...]) -> None:
    """Show the daemon's own log.

    For what kernels printed, use `hostcall tail`.

    \b
    Example:
      hostcall logs -n 20
    """
    with shared.asking(connect) as client:
        (show.as_json if as_json else show.log_entries)(client.logs(n))
