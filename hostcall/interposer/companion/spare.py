"""The spare companion, which has done all imports and forks for the later processes of a run.

A short program would otherwise spend much of its life waiting for a new Python. The spare serves
only a process for which a copy of it is as good as one that the process would have started itself.
native/companion/spawning.cpp is the other side.
"""

import contextlib
import os
import select
import signal
import socket
from collections.abc import Callable, Iterable
from typing import NoReturn

from hostcall import _native
from hostcall.core.run_settings import requested
from hostcall.system import limits, processes
from hostcall.wire.homes.home import credentials
from hostcall.wire.jobs import runs
from hostcall.wire.layouts.headers import struct_of

IDLE_SECONDS = 10.0
_REQUEST_SECONDS = 0.5
_REQUEST = struct_of("SpareRequest", ("pid", "environment_size"))
_SOCKETS = _native.ENUMS["Descriptor"]["sockets"]
# How the names of the variables begin that take effect as a process starts, or as we import.
_READ_ONCE = ("HOSTCALL_", "PYTHON", "LD_", "GLIBC_", "LANG", "LC_", "HOME", "TZ")


def start(pid: int, prepare: Callable[[], None], serve: Callable[[int], NoReturn]) -> None:
    """For a new companion, before it has a thread or has changed its limits. Starts the spare,
    unless the run has one, or is only that program. Each of its forks calls `serve`."""
    reports = os.environ.get(runs.REPORT_VARIABLE, "")
    if requested.exact or requested.functions:  # these companions inherit descriptors
        return
    with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX) as listener:
        run = runs.supervisor_of(reports)
        if run == processes.parent_of(pid) or len(processes.threads(os.getpid())) > 1:
            return
        listener.bind(f"\0hostcall-spare{reports}")
        listener.listen()
        if between := os.fork():
            os.waitpid(between, 0)
            return
        try:
            if not os.fork():  # an orphan, so that its end leaves no zombie
                serve(_Spare(listener, run).await_program(prepare))
        finally:
            os._exit(0)


class _Spare:
    """It ends with the run, or when no process has come for a while."""

    def __init__(self, listener: socket.socket, run: int) -> None:
        os.dup2(0, _SOCKETS)  # which keeps that number free for its forks
        os.chdir("/")
        processes.name_self("hostcall-spare")
        self._listener = listener
        self._run = _native.pidfd(run)
        self._surroundings = processes.surroundings(os.getpid())
        self._variables = _read_once(processes.words("self", "environ"))
        limits.lift()

    def await_program(self, prepare: Callable[[], None]) -> int:
        """Returns in a fork, with the pid of its program. The spare itself exits."""
        prepare()
        inherited = signal.signal(signal.SIGCHLD, signal.SIG_IGN)
        watched = [self._listener.fileno(), self._run]
        while select.select(watched, [], [], IDLE_SECONDS)[0] == watched[:1]:
            with contextlib.suppress(OSError), self._listener.accept()[0] as connection:
                pid, environment = self._request(connection)
                if os.fork():
                    connection.sendall(b"\0")
                    continue
                os.dup2(connection.fileno(), _SOCKETS)
                self._listener.close()
                os.close(self._run)
                signal.signal(signal.SIGCHLD, inherited)
                _take_on(pid, environment)
                return pid
        os._exit(0)

    def _request(self, connection: socket.socket) -> tuple[int, list[str]]:
        """Raises OSError for a process that must start its own companion."""
        pid, _ = credentials(connection)
        if processes.surroundings(pid) != self._surroundings:
            raise PermissionError
        connection.settimeout(_REQUEST_SECONDS)
        with connection.makefile("rb") as stream:
            head = stream.read(_REQUEST.size).ljust(_REQUEST.size, b"\0")
            said, size = _REQUEST.unpack(head)
            environment = os.fsdecode(stream.read(size)).split("\0")[:-1]
        connection.settimeout(None)
        if said != pid or _read_once(environment) != self._variables:  # gVisor gives our own pid
            raise PermissionError
        return pid, environment


def _read_once(environment: Iterable[str]) -> set[str]:
    return {entry for entry in environment if entry.startswith(_READ_ONCE)}


def _take_on(pid: int, environment: list[str]) -> None:
    os.setsid()
    with contextlib.suppress(OSError):
        os.chdir(f"/proc/{pid}/cwd")
    os.environ.clear()
    for name, _, value in (entry.partition("=") for entry in environment):
        if name:
            os.environ.setdefault(name, value)
