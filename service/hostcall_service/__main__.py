"""`python -m hostcall_service`: what `hostcall serve`, the units and on-demand starts run."""

from __future__ import annotations

import argparse
import asyncio
import dataclasses
import os
import sys
from typing import NoReturn

from hostcall.errors import HostcallError
from hostcall.text import one_line, remark
from hostcall.wire import home, launcher
from hostcall_service.daemon import AlreadyServed, serve
from hostcall_service.system import config, sandbox
from hostcall_service.system.home_watch import HomeDeleted


class _Parser(argparse.ArgumentParser):
    """Its errors quote what was typed, which must not drive the terminal."""

    def error(self, message: str) -> NoReturn:
        super().error(one_line(message))


def _parse() -> argparse.Namespace:
    parser = _Parser(
        prog="hostcall serve",
        description="Run the daemon in the foreground.",
        epilog=f"A setting such as --store-bytes is store_bytes in the file, and "
        f"{config.PREFIX}STORE_BYTES in the environment.",
        allow_abbrev=False,
    )
    where = parser.add_mutually_exclusive_group()
    where.add_argument("--system", action="store_true", help="be the machine's service")
    where.add_argument("--home", metavar="DIR", help="in place of HOSTCALL_HOME")
    parser.add_argument("--shared", action="store_true", help="open the home to every user")
    parser.add_argument("--config", metavar="FILE", help="the settings, in TOML")
    parser.add_argument("--check", action="store_true", help="check the settings, and exit")
    parser.add_argument("--on-demand", action="store_true", help=argparse.SUPPRESS)
    settings = parser.add_argument_group("settings")
    for name, setting in config.SETTINGS.items():
        settings.add_argument(f"--{name.replace('_', '-')}", metavar="V", help=setting["meaning"])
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
            for obstacle in sandbox.obstacles(settings):
                remark(obstacle)
        if not arguments.check:
            os.chdir("/")  # so that the starter's directory can be unmounted
            asyncio.run(serve(where, settings, arguments.on_demand))
    except OSError as error:
        raise HostcallError(f"cannot serve {where}: {error}") from None


def main() -> int:
    arguments = _parse()
    try:
        _run(arguments)
    except AlreadyServed as error:
        remark(str(error))
        return launcher.EXIT_ALREADY_SERVED if arguments.on_demand else 2
    except HomeDeleted as error:
        remark(str(error))
        return 1  # not 2, since a restart mends it
    except HostcallError as error:
        remark(str(error))
        return 2
    return 0


if __name__ == "__main__":
    sys.exit(main())
