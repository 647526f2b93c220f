"""A job's hold on the daemon: the segment, and attaching again when the daemon restarts."""

import contextlib
import os
import select
import socket
import threading
import time
import uuid
from collections.abc import Callable

from hostcall import _native
from hostcall.core.note_ring import NoteRing
from hostcall.errors import HostcallError
from hostcall.wire import PROTOCOL
from hostcall.wire.homes import launcher
from hostcall.wire.homes.home import Home, is_replaced
from hostcall.wire.jobs import attach, spool
from hostcall.wording.text import remark

_WAKING_SECONDS = 0.1  # more than an idle daemon sleeps between its polls
_HANDSHAKE_SECONDS = 10.0
_DYING_SECONDS = 5.0  # from the closing of a process's sockets until the driver has let it go
_GOODBYE_SECONDS = 2.0


class DaemonLink:
    """A job's connection to the attach socket, and the segment that it was given there."""

    def __init__(
        self,
        home: Home,
        identity: attach.Identity,
        patience: float,
        pid: int,
        memory: int | None = None,
    ) -> None:
        """`memory` is offered for the segment, and stays the caller's descriptor."""
        self.home = home
        self._identity = identity
        self.patience = patience
        self._pid = pid
        self._is_attached = True
        self._token = uuid.uuid4().hex
        self._uuid = ""
        self.trouble: str | None = None  # why it cannot attach again
        self._descriptors = [_native.pidfd(pid)]  # and then the segment's
        self._shared: dict[attach.Share, int] = {}  # descriptors
        self.on_stop: Callable[[attach.Stop], None] | None = None  # it must not wait
        self._lock = threading.Lock()
        self._leaving = threading.Event()
        self._gone = threading.Event()
        self._stopped_waiting = self._got_goodbye = False
        try:
            self._socket = self._say_hello(*([] if memory is None else [memory]))
        except BaseException:
            os.close(self._descriptors[0])
            raise
        try:
            if len(self._descriptors) < 2:  # the kernel leaves out one that it has no room for
                raise HostcallError("cannot attach: this process is at its limit of open files")
            self.segment = _native.Segment(self.memfd, identity.shift)
        except BaseException:
            self._send(attach.Detach())  # or it would be running until this process ends
            self._close_descriptors()
            raise
        self.notes = NoteRing(self.segment)
        self._spool_at_start: os.stat_result | None = None
        with contextlib.suppress(OSError):  # a container may not have it
            self._spool_at_start = spool.directory(home).stat()
        threading.Thread(target=self._reattach_as_needed, name="hostcall-link", daemon=True).start()

    def wait_until_stored(self, deadline: float) -> bool:
        """False if the daemon stores nothing for `patience` seconds. Raises TimeoutError."""
        progress = -1
        moved = 0.0
        while not (self.notes.flush() and self.segment.stored()):
            now = time.monotonic()
            if progress != (progress := self.segment.progress()):
                moved = now
            elif now - moved > max(self.patience, _WAKING_SECONDS):
                return False
            if now > deadline:
                raise TimeoutError
            time.sleep(min((now - moved) / 8, 0.01))
        return True

    def share(self, share: attach.Share, descriptor: int) -> None:
        """Lets the daemon read that memory. The descriptor must outlast the job."""
        with self._lock, contextlib.suppress(OSError):
            self._shared[share] = descriptor
            socket.send_fds(self._socket, [attach.encode(share)], [descriptor])

    def outlive_program(self) -> None:
        """For a companion whose program has died, or has let go of it. In the first case, what no
        daemon takes is left in a file."""
        self.notes.flush()
        self._stopped_waiting = True
        self._send(attach.LastNotes())
        if _ends_within(self._pid, _DYING_SECONDS):
            self._gone.wait(_GOODBYE_SECONDS if self._is_attached else 0)
            if not self._got_goodbye:
                spool.write(self.home, self._uuid, self.segment, self._shared, has_died=True)

    def _send(self, message: attach.LastNotes | attach.Detach) -> None:
        with self._lock, contextlib.suppress(OSError):
            self._socket.send(attach.encode(message))

    def detach(self, wait: bool) -> None:
        """With `wait`, returns when the daemon shows the job as ended. If it does not say so, what
        it has not stored is left for it in a file."""
        self._leaving.set()
        self._send(attach.Detach())
        self._gone.wait(self.patience if wait else 0)
        self._stopped_waiting = True
        with self._lock, contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        if not self._got_goodbye:
            try:
                spool.write(self.home, self._uuid, self.segment, self._shared, has_died=False)
            except OSError as error:
                why = self.home_trouble() or error.strerror
                remark(
                    f"job {self.id} ends with no daemon and cannot write to "
                    f"{spool.directory(self.home)} ({why}): records may be lost"
                )

    def home_trouble(self) -> str | None:
        """Says so if the home is gone, which is then why nothing can be stored."""
        if self._spool_at_start and is_replaced(spool.directory(self.home), self._spool_at_start):
            return f"the home {self.home} was deleted or moved"
        return None

    @property
    def memfd(self) -> int:
        return self._descriptors[1]

    def drop_after_fork(self) -> None:
        """Closes the child's copies, which must not keep the parent's segment alive."""
        self._close_descriptors()
        self.segment.unmap()

    def _say_hello(self, *offered: int) -> socket.socket:
        hello = attach.encode(
            attach.Hello(self._identity, self._token, protocol=PROTOCOL, uuid=self._uuid or None)
        )
        seconds = max(self.patience, _HANDSHAKE_SECONDS)
        deadline = time.monotonic() + seconds
        # An idle daemon may exit with our connection still in its queue.
        while time.monotonic() < deadline:
            with (
                contextlib.ExitStack() as stack,
                contextlib.suppress(ConnectionError, TimeoutError),
            ):
                connection = stack.enter_context(launcher.dial(self.home, self.patience))
                connection.settimeout(seconds)
                socket.send_fds(connection, [hello], [*self._descriptors, *offered])
                data, descriptors, _, _ = socket.recv_fds(connection, attach.MAX_MESSAGE_BYTES, 1)
                if not data:
                    continue
                answer = attach.decode_answer(data)
                if isinstance(answer, attach.Refusal):
                    if answer.protocol != PROTOCOL:
                        raise HostcallError(attach.protocols_differ(PROTOCOL, answer.protocol))
                    raise HostcallError(f"the daemon refused the job: {answer.reason}")
                if isinstance(answer, attach.Goodbye):
                    self._got_goodbye = True
                    raise HostcallError("the daemon has ended the job")
                for descriptor in descriptors:
                    os.set_inheritable(descriptor, False)
                self._descriptors += descriptors
                self.id = answer.id
                self._uuid = answer.uuid
                connection.settimeout(None)
                stack.pop_all()
                return connection
        raise HostcallError(f"the daemon at {self.home} does not answer: see whether it is stopped")

    def _reattach_as_needed(self) -> None:
        """Attaches again whenever the daemon dies, which is when it hangs up with no Goodbye."""
        while True:
            with contextlib.suppress(OSError):
                self._got_goodbye = self._await_goodbye()
            self._is_attached = False
            if self._stopped_waiting or self._got_goodbye:
                break
            try:
                connection = self._say_hello()
            except (HostcallError, OSError) as error:
                self.trouble = self.home_trouble() or str(error)
                if self._got_goodbye or self._leaving.wait(1.0):
                    break
                continue
            self.trouble, self._is_attached = None, True
            with self._lock, contextlib.suppress(OSError):
                self._socket.close()
                self._socket = connection
                for share, descriptor in self._shared.items():
                    socket.send_fds(connection, [attach.encode(share)], [descriptor])
                if self._leaving.is_set():
                    connection.send(attach.encode(attach.Detach()))
        with self._lock:
            self._close_descriptors()
        self._gone.set()

    def _await_goodbye(self) -> bool:
        while data := self._socket.recv(attach.MAX_MESSAGE_BYTES):
            if not (self.on_stop and isinstance(stop := attach.decode_answer(data), attach.Stop)):
                return True
            self.on_stop(stop)
        return False

    def _close_descriptors(self) -> None:
        self._socket.close()
        while self._descriptors:
            os.close(self._descriptors.pop())


def _ends_within(pid: int, seconds: float) -> bool:
    with contextlib.suppress(ProcessLookupError), open(_native.pidfd(pid), "rb") as process:
        return bool(select.select([process], [], [], seconds)[0])
    return True
