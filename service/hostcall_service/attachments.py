"""The attach socket: hands out segments, and sees each job through to its end."""

from __future__ import annotations

import asyncio
import contextlib
import fcntl
import os
import socket
import struct
import time
from dataclasses import dataclass
from pathlib import Path

import msgspec
import structlog

from hostcall import _native as layout
from hostcall.errors import HostcallError
from hostcall.wire import attach
from hostcall.wire.home import ATTACH_SOCKET, SocketDirectory
from hostcall_service import _native
from hostcall_service.polling import Polling
from hostcall_service.store import Store
from hostcall_service.stored_job import StoredJob

# A segment that shrank under the daemon would kill it with SIGBUS.
_SEALS = fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW | fcntl.F_SEAL_SEAL
_REATTACH_SECONDS = 10.0

log = structlog.get_logger()


@dataclass
class _Attached:
    job: StoredJob
    segment: _native.Segment
    pidfd: int  # the job's life is its process's: forked children may keep the socket open
    connection: socket.socket
    ending: asyncio.Task[None] | None = None
    bookkeeping: asyncio.Future[object] | None = None


class Attachments:
    def __init__(
        self, directory: SocketDirectory, store: Store, polling: Polling, shared: bool
    ) -> None:
        self._store, self._polling = store, polling
        self._loop = asyncio.get_running_loop()
        self._attached: dict[str, _Attached] = {}
        self._connections: dict[socket.socket, _Attached | None] = {}
        self._started = time.monotonic()
        # Jobs that an earlier daemon left running.
        self._awaited = [job for job in store.jobs() if job.record.state == "running"]
        self._give_up_on_awaited()

        self._address = directory.address(ATTACH_SOCKET)
        self._listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        Path(self._address).unlink(missing_ok=True)
        self._listener.bind(self._address)
        os.chmod(self._address, 0o666 if shared else 0o600)
        self._listener.listen(1024)
        self._listener.setblocking(False)
        self._loop.add_reader(self._listener, self._accept)

    def any(self) -> bool:
        return bool(self._attached or self._awaited)

    def tend(self) -> None:
        """The work that needs no hurry."""
        self._give_up_on_awaited()
        for attached in self._attached.values():
            idle = attached.bookkeeping is None or attached.bookkeeping.done()
            if idle and attached.job.books_are_behind():
                attached.bookkeeping = self._loop.run_in_executor(None, attached.job.update_books)

    async def close(self) -> None:
        """Jobs that are still running keep their segments, and bring them to the next daemon."""
        self._loop.remove_reader(self._listener)
        self._listener.close()
        Path(self._address).unlink(missing_ok=True)
        await asyncio.gather(*(a.ending for a in self._attached.values() if a.ending))
        for attached in self._attached.values():
            self._loop.remove_reader(attached.pidfd)
        for connection in list(self._connections):
            self._hang_up(connection)

    def _give_up_on_awaited(self) -> None:
        late = time.monotonic() - self._started > _REATTACH_SECONDS
        for job in list(self._awaited):
            if job.segment or job.record.state != "running":
                self._awaited.remove(job)
            elif late or not _may_be_alive(job.record.pid):
                self._awaited.remove(job)
                job.end_unseen()
                log.warning("job lost while no daemon ran", job=job.id)
                self._polling.recheck()

    def _accept(self) -> None:
        with contextlib.suppress(BlockingIOError, ConnectionError):
            connection, _ = self._listener.accept()
            connection.setblocking(False)
            self._connections[connection] = None
            self._loop.add_reader(connection, self._receive, connection)

    def _receive(self, connection: socket.socket) -> None:
        descriptors: list[int] = []
        try:
            data, descriptors, _, _ = socket.recv_fds(connection, attach.MAX_MESSAGE_BYTES, 2)
            if not data:
                return self._hang_up(connection)
            message, attached = attach.decode_request(data), self._connections[connection]
            if isinstance(message, attach.Hello) and not attached:
                self._welcome(connection, message, descriptors)
            elif isinstance(message, attach.Detach) and attached:
                self._end(attached, detached=True)
            else:
                raise HostcallError(f"{type(message).__name__} is out of turn")
        except BlockingIOError:
            pass
        except ConnectionError:
            self._hang_up(connection)
        except (HostcallError, msgspec.DecodeError, UnicodeError, OSError, RuntimeError) as error:
            log.warning("attach refused", reason=str(error))
            with contextlib.suppress(OSError):
                connection.send(attach.encode(attach.Refusal(str(error))))
            self._hang_up(connection)
        finally:
            for descriptor in descriptors:
                os.close(descriptor)

    def _welcome(
        self, connection: socket.socket, hello: attach.Hello, descriptors: list[int]
    ) -> None:
        _check(hello, descriptors)
        credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
        pid, uid, _ = struct.unpack("iII", credentials)
        if hello.uuid is None:
            descriptors.append(_new_segment(hello.identity.shift))
            job = self._store.create(hello.identity, pid, uid)
        else:
            job = self._store.resume(hello.uuid, uid)
            _check_segment(descriptors[1], job.record.identity.shift)

        segment = job.begin_draining(descriptors[1])
        attached = _Attached(job, segment, os.dup(descriptors[0]), connection)
        self._attached[job.id] = self._connections[connection] = attached
        self._polling.add(segment)
        self._loop.add_reader(attached.pidfd, self._end, attached, False)
        event = "job reattached" if hello.uuid else "job attached"
        log.info(event, job=job.id, name=hello.identity.name, pid=pid, uid=uid)
        welcome = attach.encode(attach.Welcome(job.id, job.record.uuid))
        socket.send_fds(connection, [welcome], [] if hello.uuid else descriptors[1:])

    def _end(self, attached: _Attached, detached: bool) -> None:
        if attached.ending is None:
            self._loop.remove_reader(attached.pidfd)
            os.close(attached.pidfd)
            attached.ending = self._loop.create_task(self._finish(attached, detached))

    async def _finish(self, attached: _Attached, detached: bool) -> None:
        job = attached.job
        self._polling.remove(attached.segment)
        try:
            await self._loop.run_in_executor(None, job.end, detached)
            log.info(
                "job ended",
                job=job.id,
                state=job.record.state,
                problems=job.record.summary.problems,
            )
        finally:
            del self._attached[job.id]
            with contextlib.suppress(OSError):
                attached.connection.send(attach.encode(attach.Goodbye()))
            self._hang_up(attached.connection)
            self._polling.recheck()

    def _hang_up(self, connection: socket.socket) -> None:
        if connection in self._connections:
            del self._connections[connection]
            self._loop.remove_reader(connection)
            connection.close()


def _check(hello: attach.Hello, descriptors: list[int]) -> None:
    if hello.layout != layout.LAYOUT_VERSION:
        raise HostcallError(
            f"the job has segment layout {hello.layout} and the daemon {layout.LAYOUT_VERSION}: "
            "install the same hostcall for both, or give the job a HOSTCALL_HOME of its own"
        )
    if not layout.MIN_SHIFT <= hello.identity.shift <= layout.MAX_SHIFT:
        raise HostcallError("the ring size is out of range")
    if len(descriptors) != (1 if hello.uuid is None else 2):
        raise HostcallError("the job sent the wrong descriptors")
    if "pidfd" not in os.readlink(f"/proc/self/fd/{descriptors[0]}"):
        raise HostcallError("the job sent no pidfd")


def _new_segment(shift: int) -> int:
    descriptor = os.memfd_create("hostcall", os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
    try:
        os.ftruncate(descriptor, _native.segment_bytes(shift))
        fcntl.fcntl(descriptor, fcntl.F_ADD_SEALS, _SEALS)
    except OSError:
        os.close(descriptor)
        raise
    return descriptor


def _check_segment(descriptor: int, shift: int) -> None:
    sealed = fcntl.fcntl(descriptor, fcntl.F_GET_SEALS) & _SEALS == _SEALS
    if not sealed or os.fstat(descriptor).st_size != _native.segment_bytes(shift):
        raise HostcallError("that is not the job's segment")


def _may_be_alive(pid: int) -> bool:
    """Pid 0 is a process in a namespace that we cannot see into."""
    try:
        if pid:
            os.kill(pid, 0)
    except PermissionError:
        pass
    except ProcessLookupError:
        return False
    return True
