"""A job's hold on the daemon: the segment, the notes that go through it, and reattaching."""

from __future__ import annotations

import collections
import contextlib
import os
import re
import socket
import threading
import time
import uuid

import msgspec

from hostcall import _native
from hostcall.errors import HostcallError
from hostcall.text import remark
from hostcall.wire import attach, launcher, notes, spool
from hostcall.wire.home import Home, is_replaced

_HANDSHAKE_SECONDS = 10.0


class Attachment:
    def __init__(self, home: Home, identity: attach.Identity, patience: float, pid: int) -> None:
        self._home, self._identity, self._patience = home, identity, patience
        self._token, self._uuid = uuid.uuid4().hex, ""
        self.trouble: str | None = None  # why it cannot attach again
        self._descriptors = [_native.pidfd(pid)]  # and then the segment's
        self._unsent: collections.deque[bytes] = collections.deque()
        self._lock = threading.Lock()
        self._leaving = threading.Event()
        self._gone = threading.Event()
        self._given_up = self._seen_off = False
        try:
            self._socket = self._introduce()
        except BaseException:
            os.close(self._descriptors[0])
            raise
        try:
            self.segment = self._map_segment()
        except BaseException:
            with contextlib.suppress(OSError):  # or it would be running until this process ends
                self._socket.send(attach.encode(attach.Detach()))
            self._close_descriptors()
            raise
        self._spool_at_start: os.stat_result | None = None
        with contextlib.suppress(OSError):  # a container may not have it
            self._spool_at_start = spool.directory(home).stat()
        threading.Thread(target=self._keep, name="hostcall-keeper", daemon=True).start()

    def note(self, note: notes.Note) -> None:
        """Never waits. What does not fit in the ring yet is kept for later."""
        self._unsent.append(notes.encode(note))
        self._send_notes()

    def wait_until_stored(self, deadline: float) -> bool:
        """False if the daemon stores nothing for `patience` seconds. Raises TimeoutError."""
        progress, moved = -1, 0.0
        while not (self._send_notes() and self.segment.stored()):
            now = time.monotonic()
            if progress != (progress := self.segment.progress()):
                moved = now
            elif now - moved > self._patience:
                return False
            if now > deadline:
                raise TimeoutError
            time.sleep(min((now - moved) / 8, 0.01))
        return True

    def detach(self, wait: bool) -> None:
        """With `wait`, returns when the daemon shows the job as ended. If it does not say so, what
        it has not stored is left for it in a file."""
        self._leaving.set()
        with self._lock, contextlib.suppress(OSError):
            self._socket.send(attach.encode(attach.Detach()))
        self._gone.wait(self._patience if wait else 0)
        self._given_up = True
        with self._lock, contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        if not self._seen_off:
            try:
                spool.write(self._home, self._uuid, self.segment)
            except OSError as error:
                why = self.home_trouble() or error.strerror
                remark(
                    f"job {self.id} ends with no daemon and cannot write to "
                    f"{spool.directory(self._home)} ({why}): records may be lost"
                )

    def home_trouble(self) -> str | None:
        """Says so if the home is gone, which is then why nothing can be stored."""
        if self._spool_at_start and is_replaced(spool.directory(self._home), self._spool_at_start):
            return f"the home {self._home} was deleted or moved"
        return None

    @property
    def memfd(self) -> int:
        return self._descriptors[1]

    def abandon(self) -> None:
        """For the child of a fork, whose copies must not keep the parent's segment alive."""
        self._close_descriptors()
        self.segment.unmap()

    def _map_segment(self) -> _native.Segment:
        if len(self._descriptors) < 2:  # the kernel leaves out one that it has no room for
            raise HostcallError("cannot attach: this process is at its limit of open files")
        return _native.Segment(self.memfd, self._identity.shift)

    def _send_notes(self) -> bool:
        with self._lock:
            while self._unsent and self.segment.write_note(self._unsent[0]):
                self._unsent.popleft()
            return not self._unsent

    def _introduce(self) -> socket.socket:
        hello = attach.encode(
            attach.Hello(_native.LAYOUT_VERSION, self._identity, self._token, self._uuid or None)
        )
        seconds = max(self._patience, _HANDSHAKE_SECONDS)
        deadline = time.monotonic() + seconds
        # An idle daemon may exit with our connection still in its queue.
        while time.monotonic() < deadline:
            with (
                contextlib.ExitStack() as stack,
                contextlib.suppress(ConnectionError, TimeoutError),
            ):
                connection = stack.enter_context(launcher.dial(self._home, self._patience))
                connection.settimeout(seconds)
                socket.send_fds(connection, [hello], self._descriptors)
                data, descriptors, _, _ = socket.recv_fds(connection, attach.MAX_MESSAGE_BYTES, 1)
                if not data:
                    continue
                answer = _decode_answer(data)
                if isinstance(answer, attach.Refusal):
                    raise HostcallError(f"the daemon refused the job: {_explained(answer.reason)}")
                if isinstance(answer, attach.Goodbye):
                    self._seen_off = True
                    raise HostcallError("the daemon has ended the job")
                for descriptor in descriptors:
                    os.set_inheritable(descriptor, False)
                self._descriptors += descriptors
                self.id, self._uuid = answer.id, answer.uuid
                connection.settimeout(None)
                stack.pop_all()
                return connection
        raise HostcallError(
            f"the daemon at {self._home} does not answer: see whether it is stopped"
        )

    def _keep(self) -> None:
        """After its welcome the daemon says only goodbye. Any other end of a read is its death."""
        while True:
            with contextlib.suppress(OSError):
                self._seen_off = bool(self._socket.recv(attach.MAX_MESSAGE_BYTES))
            if self._given_up or self._seen_off:
                break
            try:
                connection = self._introduce()
            except (HostcallError, OSError) as error:
                self.trouble = self.home_trouble() or str(error)
                if self._seen_off or self._leaving.wait(1.0):
                    break
                continue
            self.trouble = None
            with self._lock, contextlib.suppress(OSError):
                self._socket.close()
                self._socket = connection
                if self._leaving.is_set():
                    connection.send(attach.encode(attach.Detach()))
        with self._lock:
            self._close_descriptors()
        self._gone.set()

    def _close_descriptors(self) -> None:
        self._socket.close()
        while self._descriptors:
            os.close(self._descriptors.pop())


def _decode_answer(data: bytes) -> attach.Welcome | attach.Goodbye | attach.Refusal:
    try:
        answer: attach.Welcome | attach.Goodbye | attach.Refusal = attach.decode_answer(data)
    except msgspec.DecodeError as error:
        raise HostcallError(
            f"cannot read the daemon's answer ({error}): upgrade the job's hostcall"
        ) from None
    return answer


def _explained(reason: str) -> str:
    """An old daemon names both layouts, and does not say which side to upgrade."""
    found = re.match(r"the job has segment layout (\d+) and the daemon (\d+):", reason)
    return attach.layouts_differ(int(found[1]), int(found[2])) if found else reason
