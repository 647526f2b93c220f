"""The ends of a child process that atexit does not see.

A forked child leaves by os._exit so as not to run its parent's exit hooks. That is its clean end,
and Python has no hook for it, so os._exit is wrapped in such a child, and nowhere else.
"""

import os
import sys
import threading
from collections.abc import Callable
from typing import NoReturn

from hostcall.system import processes


class _Exit:
    """Replaces os._exit, and calls a function first."""

    def __init__(self, function: Callable[[], None], seconds: float) -> None:
        self.seconds = seconds
        self._function = function
        self._exit = os._exit

    def __call__(self, status: int) -> NoReturn:
        # The caller may be a watchdog or a signal handler, ending a process that is stuck with the
        # function's locks held. So the function gets a thread of its own, and only so much time.
        try:
            thread = threading.Thread(target=self._function, name="hostcall-exit", daemon=True)
            thread.start()
            thread.join(min(self.seconds, threading.TIMEOUT_MAX))
        finally:
            self._exit(status)


def call_as_child_leaves(function: Callable[[], None], seconds: float) -> None:
    """Does nothing unless this process is a forked child or a worker of multiprocessing. os._exit
    waits up to `seconds` for the function, which must be the same one at every call."""
    util = sys.modules.get("multiprocessing.util")
    if util and util.process.parent_process():
        util.Finalize(None, function, exitpriority=0)  # a worker runs only its own exit hooks
    elif not processes.is_forked(os.getpid()):  # which may be from before hostcall was imported
        return
    if isinstance(os._exit, _Exit):
        os._exit.seconds = max(os._exit.seconds, seconds)
    else:
        os._exit = _Exit(function, seconds)
