"""`python -m hostcall_service`: what `hostcall serve`, the units and on-demand starts run."""

from __future__ import annotations

import argparse
import asyncio
import dataclasses
import os
import sys

from hostcall.errors import HostcallError
from hostcall.text import remark
from hostcall.wire import home, launcher
from hostcall_service import config
from hostcall_service.daemon import AlreadyServed, serve


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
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


def main() -> int:
    arguments = _parse()
    where = home.SYSTEM if arguments.system else home.find(arguments.home)
    where = dataclasses.replace(where, system=where.system or arguments.shared)
    flags = {name: getattr(arguments, name) for name in config.SETTINGS}
    try:
        given = {name: value for name, value in flags.items() if value is not None}
        settings = config.load(arguments.config, where == home.SYSTEM, given)
        if not arguments.check:
            os.chdir("/")  # so that the starter's directory can be unmounted
            asyncio.run(serve(where, settings, arguments.on_demand))
    except AlreadyServed as error:
        remark(str(error))
        return launcher.EXIT_ALREADY_SERVED if arguments.on_demand else 2
    except HostcallError as error:
        remark(str(error))
        return 2
    except OSError as error:
        remark(f"cannot serve {where}: {error}")
        return 2
    return 0


if __name__ == "__main__":
    sys.exit(main())
