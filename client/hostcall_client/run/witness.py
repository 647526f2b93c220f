"""The witness: a process beside the program, which tells `run` who else has had a signal.

A signal does not say whether it was sent to one process, to a group, or to all of a job. One that
the witness has had too was not for `run` alone, so the program has it already.
"""

import contextlib
import ctypes
import os
import signal
import socket
import struct
from collections.abc import Sequence
from pathlib import Path

from hostcall.system import processes

Sent = tuple[int, int]  # a signal, and the process that sent it

_SENT = struct.Struct("2i")
_MOST_SENT = 256
_LOOK_SECONDS = 0.2
_ANSWER_SECONDS = 1.0
_ASK, _MIRRORING, _AWAKE = b"?", b"stops", b"goes on"


def take_pending() -> list[signal.struct_siginfo]:
    """The signals that wait for this process, which blocks them all."""
    return [*iter(lambda: signal.sigtimedwait(signal.valid_signals(), 0), None)]


class Witness:
    """`run`'s end of it. Without room for a process, it has seen nothing."""

    def __init__(self, command: Sequence[str], is_apart: bool = False) -> None:
        """Call it with all signals blocked, and before there are threads. One that `is_apart` has a
        process group of its own."""
        self._socket, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._socket.settimeout(_ANSWER_SECONDS)
        self.pid = -1
        self._unanswered = 0
        with theirs, contextlib.suppress(OSError):
            self.pid = os.fork()
            if not self.pid:
                try:
                    _serve(theirs, command, keeps_in_step=not is_apart)
                finally:
                    os._exit(0)
            if is_apart:
                os.setpgid(self.pid, self.pid)

    def begin(self, program: int) -> None:
        """It forgets the signals so far, which the program may not have had."""
        self._tell(b"%d" % program)

    def seen(self) -> set[Sent]:
        """The signals since the last call."""
        sent: set[Sent] = set()
        with contextlib.suppress(OSError):
            if processes.is_stopped(self.pid):  # with its group, of which only `run` has gone on
                os.kill(self.pid, signal.SIGCONT)
            self._socket.send(_ASK)
            self._unanswered += 1
            while self._unanswered:
                sent |= {*_SENT.iter_unpack(self._socket.recv(1 + _MOST_SENT * _SENT.size)[1:])}
                self._unanswered -= 1
        return sent

    def set_mirroring(self, is_mirroring: bool) -> None:
        """Whether `run` is stopped only because the program is."""
        self._tell(_MIRRORING if is_mirroring else _AWAKE)

    def end(self) -> None:
        self._socket.close()
        with contextlib.suppress(OSError):
            if self.pid > 0 and not os.waitpid(self.pid, os.WNOHANG)[0]:
                os.kill(self.pid, signal.SIGKILL)
                os.waitpid(self.pid, 0)

    def _tell(self, message: bytes) -> None:
        with contextlib.suppress(OSError):
            self._socket.send(message)


def _serve(line: socket.socket, command: Sequence[str], keeps_in_step: bool) -> None:
    """Until `run` has gone. A stopped `run` can do nothing, so this keeps the two in step then."""
    run = os.getppid()
    os.closerange(0, line.fileno())
    os.closerange(line.fileno() + 1, os.sysconf("SC_OPEN_MAX"))
    with contextlib.suppress(OSError):
        Path("/proc/self/comm").write_text("signal-witness")
        _rename(b"\0".join(map(os.fsencode, command)))
    program = int(line.recv(16))
    take_pending()
    line.settimeout(_LOOK_SECONDS)
    is_mirroring = were_apart = False
    while True:
        try:
            message = line.recv(16)
        except TimeoutError:
            with contextlib.suppress(OSError):  # as after a #! line, or an exec
                if not processes.is_forked(program):
                    _rename(Path(f"/proc/{program}/cmdline").read_bytes())
            are_apart = processes.is_stopped(run) and not processes.is_stopped(program)
            are_apart &= keeps_in_step
            if are_apart and were_apart:
                os.kill(*((run, signal.SIGCONT) if is_mirroring else (program, signal.SIGSTOP)))
            were_apart = are_apart and not were_apart
            continue
        if not message:
            return
        if message == _ASK:
            sent = {_SENT.pack(each.si_signo, each.si_pid) for each in take_pending()}
            line.send(_ASK + b"".join([*sent][:_MOST_SENT]))
        else:
            is_mirroring, were_apart = message == _MIRRORING, False


def _rename(command: bytes) -> None:
    """So that `pkill` takes it along with the program, and not with hostcall."""
    start, end = map(int, processes.status_fields(os.getpid())[45:47])  # of its arguments
    if start < end:
        words = (b"witness:\0" + command)[: end - start - 1]
        ctypes.memmove(start, words.ljust(end - start, b"\0"), end - start)
