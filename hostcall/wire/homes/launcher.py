"""Reaching a home's daemon, and starting one where that is allowed."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import threading
import time

from hostcall.errors import HostcallError
from hostcall.system import limits, processes
from hostcall.wire.homes.home import SYSTEM, Home, connect, credentials

EXIT_ALREADY_SERVED = 3
# A job may be a service itself, and our daemon must not speak for it.
_SYSTEMD_VARIABLES = ("NOTIFY_SOCKET", "WATCHDOG_USEC", "JOURNAL_STREAM")
_ON_DEMAND = "--on-demand"
_START_SECONDS = 30.0  # an interpreter can take long to start on a loaded machine


def daemon_command(*arguments: str) -> list[str]:
    return [sys.executable, "-P", "-m", "hostcall_service", *arguments]


def dial(home: Home, patience: float) -> socket.socket:
    """A connection to the attach socket. It also tells a client when the daemon has gone."""
    deadline = time.monotonic() + (patience if home.system else max(patience, _START_SECONDS))
    started: _OnDemandDaemon | None = None
    while not (connection := connect(home, patience)) or _is_cramped(connection):
        if connection and (home.system or time.monotonic() > deadline):
            break
        if connection:
            connection.close()
        elif time.monotonic() > deadline:
            if home.system and home != SYSTEM and not os.path.exists(home.store):
                raise HostcallError(f"no daemon answers at {home}, which has been deleted or moved")
            command = "systemctl start hostcall" if home == SYSTEM else "hostcall serve"
            advice = f"its operator starts it with `{command}`; or " if home.system else ""
            raise HostcallError(
                f"no daemon answers at {home.sockets}: {advice}set HOSTCALL_HOME to a home of yours"
            )
        if not home.system and (started is None or started.has_exited()):
            started = _OnDemandDaemon(home)
        time.sleep(0.01)
    return connection


def ask_cramped_daemon_to_leave(home: Home) -> bool:
    """For a daemon that `dial` has started in its place. Returns whether there is one."""
    with contextlib.suppress(HostcallError, OSError):
        if connection := connect(home, 1.0):
            with connection:
                if _is_cramped(connection):
                    os.kill(credentials(connection)[0], signal.SIGTERM)
                    return True
    return False


def _is_cramped(connection: socket.socket) -> bool:
    """Whether its daemon was started on demand, with a lower hard `ulimit` than ours."""
    daemon, _ = credentials(connection)
    with contextlib.suppress(OSError):
        if limits.are_tighter(daemon):
            return _ON_DEMAND in processes.words(daemon, "cmdline")
    return False


class _OnDemandDaemon:
    """A daemon that was started on demand. Several may race, and the home's lock picks one."""

    def __init__(self, home: Home) -> None:
        from hostcall.system import memory_files  # whose ctypes would slow each command's start

        self._error_text = ""
        self._ended = threading.Event()
        # It outlives us, so it must not hold our pipes open or get our terminal's signals.
        self._error_file = open(memory_files.create("hostcall-errors"), "rb")  # noqa: SIM115
        self._process = subprocess.Popen(
            daemon_command(f"--home={home.store}", _ON_DEMAND),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=self._error_file,
            start_new_session=True,
            env={k: v for k, v in os.environ.items() if k not in _SYSTEMD_VARIABLES},
        )
        threading.Thread(target=self._reap, name="hostcall-reaper", daemon=True).start()

    def _reap(self) -> None:
        self._process.wait()
        with self._error_file:
            self._error_text = os.pread(self._error_file.fileno(), 1 << 16, 0).decode(
                errors="replace"
            )
        self._ended.set()

    def has_exited(self) -> bool:
        """Whether it has left the home to another daemon. Raises if it could not start."""
        if self._ended.is_set() and self._process.returncode not in (0, EXIT_ALREADY_SERVED):
            last = self._error_text.strip().rpartition("\n")[2].removeprefix("hostcall: ")
            status = f"status {self._process.returncode}"
            raise HostcallError(f"the daemon could not start: {last or status}")
        return self._ended.is_set()
