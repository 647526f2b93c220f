"""The terminal, for a program that makes a process group of its own, as `timeout` does.

Alone, it would have led the group that a shell gives the terminal to, and so have stayed in that.
Under `run` it leaves that group, and would be stopped as soon as it read.
"""

import contextlib
import os
import signal
from collections.abc import Collection


class Terminal:
    """Use it with SIGTTOU blocked. `own` are the processes of `run`."""

    def __init__(self, program: int, own: Collection[int]) -> None:
        self._program = program
        self._own = own
        self.may_lend = False
        with contextlib.suppress(OSError):
            self.may_lend = os.getpgrp() == os.getpid() and _foreground() >= 0

    def lend(self) -> bool:
        """If the program has left, and `run` is in the foreground. Returns whether it has."""
        with contextlib.suppress(OSError):
            has_left = self.may_lend and os.getpgid(self._program) == self._program
            if has_left and _foreground() == os.getpid():
                self.may_lend = not self._has_company()  # such as a pager, which needs it too
                if self.may_lend:
                    _set_foreground(self._program)
                    os.killpg(self._program, signal.SIGCONT)  # for those that have tried to read
                    return True
        return False

    def take_back(self) -> None:
        with contextlib.suppress(OSError):
            if self.may_lend and _foreground() == self._program:
                _set_foreground(os.getpid())

    def _has_company(self) -> bool:
        for pid in {int(name) for name in os.listdir("/proc") if name.isdigit()} - {*self._own}:
            with contextlib.suppress(OSError):
                if os.getpgid(pid) == os.getpid():
                    return True
        return False


def _foreground() -> int:
    with open("/dev/tty", "rb", buffering=0) as terminal:
        return os.tcgetpgrp(terminal.fileno())


def _set_foreground(group: int) -> None:
    with open("/dev/tty", "rb", buffering=0) as terminal:
        os.tcsetpgrp(terminal.fileno(), group)
