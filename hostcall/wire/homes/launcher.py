"""Reaching a home's daemon, and starting one where that is allowed."""

from __future__ import annotations

import contextlib
import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time

from hostcall.errors import HostcallError
from hostcall.system import limits, processes
from hostcall.wire.homes.home import ATTACH_SOCKET, SYSTEM, Home, SocketDirectory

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
    while not (connection := _try_connect(home, patience)) or _is_cramped(_peer_of(connection)):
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
        if connection := _try_connect(home, 1.0):
            with connection:
                if _is_cramped(pid := _peer_of(connection)):
                    os.kill(pid, signal.SIGTERM)
                    return True
    return False


def _peer_of(connection: socket.socket) -> int:
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
    return int.from_bytes(credentials[:4], sys.byteorder)


def _is_cramped(daemon: int) -> bool:
    """Whether it was started on demand, by a process with a lower hard `ulimit` than ours."""
    with contextlib.suppress(OSError):
        if limits.are_tighter(daemon):
            return _ON_DEMAND in processes.words(daemon, "cmdline")
    return False


def _try_connect(home: Home, patience: float) -> socket.socket | None:
    connection = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    connection.settimeout(patience)
    try:
        with contextlib.closing(SocketDirectory(home)) as directory:
            connection.connect(directory.address(ATTACH_SOCKET))
        return connection
    except OSError as error:
        connection.close()
        if isinstance(error, FileNotFoundError | ConnectionRefusedError | BlockingIOError):
            return None
        raise HostcallError(f"cannot use the home {home.sockets}: {error.strerror}") from None


class _OnDemandDaemon:
    """A daemon that was started on demand. Several may race, and the home's lock picks one."""

    def __init__(self, home: Home) -> None:
        self._error_text = ""
        self._ended = threading.Event()
        # It outlives us, so it must not hold our pipes open or get our terminal's signals.
        self._error_file = tempfile.TemporaryFile()  # noqa: SIM115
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
