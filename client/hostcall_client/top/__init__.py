"""`hostcall top`. Feeds ask the daemons on threads of their own, and panes draw their answers."""

from __future__ import annotations

import os
import sys

from hostcall.errors import HostcallError


def watch(connect: list[str], all_users: bool) -> None:
    # Textual reads keys from the first and draws on the last.
    if not all(map(os.isatty, (0, 1, 2))) or os.environ.get("TERM") == "dumb":
        raise HostcallError("top needs a terminal: `hostcall ps` lists the jobs without one")
    from hostcall_client.top.app import Top

    app = Top(connect, all_users)
    app.run(mouse=False)  # so that the terminal's own selection goes on working
    if app.return_code:
        sys.exit(2)
