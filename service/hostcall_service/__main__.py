"""`python -m hostcall_service`: what `hostcall serve` and on-demand starts run."""

from __future__ import annotations

import argparse
import asyncio
import os
import sys

from hostcall.errors import HostcallError
from hostcall.text import remark
from hostcall.wire import home, launcher
from hostcall_service.daemon import AlreadyServed, serve


def main() -> int:
    parser = argparse.ArgumentParser(prog="hostcall_service")
    parser.add_argument("--home")
    parser.add_argument("--system", action="store_true")
    parser.add_argument("--on-demand", action="store_true")
    arguments = parser.parse_args()
    where = home.SYSTEM if arguments.system else home.find(arguments.home)
    os.chdir("/")  # so that the starter's directory can be unmounted
    try:
        asyncio.run(serve(where, arguments.on_demand))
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
