"""`python -m hostcall_service`: what `hostcall serve`, the units and on-demand starts run."""

from __future__ import annotations

import argparse
import asyncio
import dataclasses
import os
import sys
from typing import NoReturn

if __name__ == "__main__":
    # structlog would import it, for a console that the daemon lacks, in a quarter of its start.
    sys.modules["rich"] = None  # type: ignore[assignment]

from hostcall.errors import HostcallError
from hostcall.wire.homes import home, launcher
from hostcall.wording.text import one_line, remark
from hostcall_service.daemon import AlreadyRunning, serve
from hostcall_service.system import config, sandbox
from hostcall_service.system.home_watch import HomeDeleted

_DESCRIPTION = """\
Run the daemon in the foreground. It stores what GPU kernels report, and
answers the other commands. One starts by itself when it is needed, so run
this only to share a daemon, to open a port, or to try settings.

A job is one process's use of one device. A home is a daemon's directory, with
its sockets and its store of jobs."""
_SETTINGS = f"""\
Each can also be given in the environment ({config.PREFIX}STORE_BYTES) or in
the file (store_bytes). A flag overrides the environment, and that the file.
A SIZE is written like 512MiB or 4GB."""
_EXAMPLES = """\
examples:
  hostcall serve --home /scratch/hostcall --store-bytes 100GiB
  hostcall serve --metrics-address 127.0.0.1:9470
  hostcall serve --system --check"""


class _Parser(argparse.ArgumentParser):
    """Escapes its errors, since they quote what was typed, which must not drive the terminal."""

    def error(self, message: str) -> NoReturn:
        super().error(one_line(message))


def _parse() -> argparse.Namespace:
    parser = _Parser(
        prog="hostcall serve",
        usage="%(prog)s [options] [settings]",
        description=_DESCRIPTION,
        epilog=_EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    where = parser.add_mutually_exclusive_group()
    where.add_argument(
        "--system",
        action="store_true",
        help=f"be the daemon for all users of this machine, with its store in {home.SYSTEM.store}",
    )
    where.add_argument(
        "--home",
        metavar="DIR",
        help="keep the sockets and the store in DIR (default: $HOSTCALL_HOME, or else the "
        "home that the other commands use)",
    )
    parser.add_argument(
        "--shared",
        action="store_true",
        help="let other users run jobs in this home, by setting HOSTCALL_HOME to it",
    )
    parser.add_argument(
        "--config",
        metavar="FILE",
        help="read settings from this TOML file (default: $HOSTCALL_CONFIG, or else "
        f"~/.config/hostcall/hostcall.toml, or with --system {config.SYSTEM_FILE})",
    )
    parser.add_argument(
        "--check",
        action="store_true",
        help="only check the settings, and exit with 2 if one is wrong",
    )
    parser.add_argument("--on-demand", action="store_true", help=argparse.SUPPRESS)
    settings = parser.add_argument_group("settings", _SETTINGS)
    for name, setting in config.SETTINGS.items():
        settings.add_argument(config.flag(name), metavar=setting["form"], help=setting["meaning"])
    return parser.parse_args()


def _run(arguments: argparse.Namespace) -> None:
    where = home.SYSTEM if arguments.system else home.find(arguments.home)
    where = dataclasses.replace(where, system=where.system or arguments.shared)
    flags = {name: getattr(arguments, name) for name in config.SETTINGS}
    given = {name: value for name, value in flags.items() if value is not None}
    try:
        settings = config.load(arguments.config, where == home.SYSTEM, given)
        # systemd sets INVOCATION_ID for each service.
        if where == home.SYSTEM and (arguments.check or "INVOCATION_ID" in os.environ):
            for warning in sandbox.warnings(settings):
                remark(warning)
        if not arguments.check:
            os.chdir("/")  # so that the starter's directory can be unmounted
            asyncio.run(serve(where, settings, arguments.on_demand))
    except OSError as error:
        raise HostcallError(f"cannot run a daemon in {where}: {error}") from None


def main() -> int:
    arguments = _parse()
    try:
        _run(arguments)
    except HostcallError as error:
        remark(str(error))
        if isinstance(error, AlreadyRunning) and arguments.on_demand:
            return launcher.EXIT_ALREADY_SERVED
        return 1 if isinstance(error, HomeDeleted) else 2  # a restart mends the first
    return 0


if __name__ == "__main__":
    sys.exit(main())
