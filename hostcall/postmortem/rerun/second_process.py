"""Starting second processes, having them run a plan's candidates, and ending them."""

import contextlib
import os
import re
import socket
import subprocess
import sys
import time
from collections.abc import Iterator

from hostcall.postmortem.rerun import plan
from hostcall.postmortem.rerun.plan import Ending, Plan
from hostcall.system import paths

_TOO_SLOW = "it took too long"
_MOST_PROCESSES = 3  # each fault ends one
_CANDIDATE_SECONDS = 3.0  # for one may wait for ever, for what another stream was to do
# So that it is no part of the run, and that its fault makes no dump and waits for no debugger.
_LEFT_OUT = re.compile(r"HOSTCALL_|CUDA_.*(COREDUMP|WAITS_ON_EXCEPTION)|CUDA_MODULE_.*LOADING")
_SETTINGS = {
    "LD_PRELOAD": str(paths.INTERPOSER),
    # It uses one stream, and a context with fewer queues is less work for the driver.
    "CUDA_DEVICE_MAX_CONNECTIONS": "1",
}


def endings(given: Plan) -> Iterator[Ending]:
    """One for each candidate in turn, within `plan.SECONDS`. By the time that the iterator is
    exhausted, every process has gone."""
    deadline = time.monotonic() + plan.SECONDS
    started: list[_Process] = []

    def ready() -> _Process | str:
        """Or why there is none."""
        while True:
            if process := next((each for each in started if each.is_usable()), None):
                return process
            if time.monotonic() >= deadline:
                return _TOO_SLOW
            if len(started) == _MOST_PROCESSES:
                return started[-1].trouble or "too many of the others had failed"
            started.append(_Process(deadline))
            started[-1].tell(given)

    try:
        # One fault is expected, so the process that goes on after it starts with the first.
        started.extend(_Process(deadline) for _ in given.candidates[:2])
        for each in started:
            each.tell(given)
        for index in range(len(given.candidates)):
            found = ready()
            yield Ending(trouble=found) if isinstance(found, str) else found.run(index)
    finally:
        for each in started:
            each.end()
        for each in started:
            each.await_end()


class _Process:
    """It has no file of the program's, and gets the plan through its socket alone."""

    def __init__(self, deadline: float) -> None:
        self.trouble: str | None = None  # why it has never been ready
        self._is_ready = self._has_ended = False
        self._deadline = deadline
        self._socket, theirs = socket.socketpair()
        kept = {name: value for name, value in os.environ.items() if not _LEFT_OUT.match(name)}
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", __package__],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                env=kept | _SETTINGS,
            )

    def tell(self, message: Plan | int) -> None:
        with contextlib.suppress(OSError):  # its answer is then missing too
            self._socket.settimeout(_seconds_until(self._deadline))
            plan.send(self._socket, message)

    def is_usable(self) -> bool:
        """Waits until it is ready."""
        if not (self._is_ready or self._has_ended):
            self.trouble = self._answer(self._deadline).trouble
            self._is_ready = not self.trouble
            if self.trouble:
                self.end()
        return not self._has_ended

    def run(self, index: int) -> Ending:
        self.tell(index)
        ending = self._answer(min(self._deadline, time.monotonic() + _CANDIDATE_SECONDS))
        if ending.cause:
            self.end()
        return ending

    def end(self) -> None:
        """It leaves by itself once the driver has returned, so no call is cut short."""
        self._has_ended = True
        self._socket.close()

    def await_end(self) -> None:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(_seconds_until(self._deadline))
        self._process.kill()
        self._process.wait()

    def _answer(self, deadline: float) -> Ending:
        try:
            self._socket.settimeout(_seconds_until(deadline))
            return plan.receive(self._socket, Ending)
        except (OSError, EOFError) as error:
            self.end()
            self._process.kill()
            is_late = isinstance(error, TimeoutError)
            return Ending(trouble=_TOO_SLOW if is_late else "the second process has crashed")


def _seconds_until(deadline: float) -> float:
    return max(deadline - time.monotonic(), 0.001)
