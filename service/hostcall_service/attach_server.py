"""The attach socket: hands out segments, and says goodbye when a job's records are all stored."""

from __future__ import annotations

import asyncio
import collections
import contextlib
import os
import select
import socket
import struct
from dataclasses import dataclass

import msgspec
import structlog

from hostcall import _native as layout
from hostcall.errors import HostcallError
from hostcall.wire import attach
from hostcall_service import segments
from hostcall_service.attachments import Attached, Attachments
from hostcall_service.polling import signals

_USER_CONNECTIONS = 4096  # a job has three, and a client one

log = structlog.get_logger()


@dataclass
class _Peer:
    connection: socket.socket
    uid: int
    attached: Attached | None = None


class AttachServer:
    def __init__(self, listener: socket.socket, attachments: Attachments) -> None:
        self._listener, self._attachments = listener, attachments
        self._loop = asyncio.get_running_loop()
        self._peers: dict[socket.socket, _Peer] = {}
        self._counts = collections.Counter[int]()
        self._listen()

    def close(self) -> None:
        self._loop.remove_reader(self._listener)
        for peer in list(self._peers.values()):
            self._hang_up(peer)

    def _listen(self) -> None:
        if self._listener.fileno() >= 0:
            self._loop.add_reader(self._listener, self._accept)

    def _accept(self) -> None:
        try:
            connection, _ = self._listener.accept()
        except (BlockingIOError, ConnectionError):
            return
        except OSError as error:  # out of descriptors, and the socket stays readable
            log.error("cannot accept a connection", reason=str(error))
            self._loop.remove_reader(self._listener)
            self._loop.call_later(1.0, self._listen)
            return
        connection.setblocking(False)
        credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
        peer = self._peers[connection] = _Peer(connection, *struct.unpack("4xI4x", credentials))
        self._counts[peer.uid] += 1
        self._loop.add_reader(connection, self._receive, peer)
        if self._counts[peer.uid] > _USER_CONNECTIONS:
            self._answer(peer, attach.Refusal(f"you have {_USER_CONNECTIONS:,} connections open"))

    def _receive(self, peer: _Peer) -> None:
        descriptors: list[int] = []
        try:
            data, descriptors, _, _ = socket.recv_fds(peer.connection, attach.MAX_MESSAGE_BYTES, 2)
            if not data:
                return self._hang_up(peer)
            version = attach.decode_layout(data).layout
            if version not in (None, layout.LAYOUT_VERSION):
                raise segments.UnknownLayout(version or 0)
            message = attach.decode_request(data)
            if isinstance(message, attach.Hello) and not peer.attached:
                self._welcome(peer, message, descriptors)
            elif isinstance(message, attach.Detach) and peer.attached:
                self._attachments.end(peer.attached, detached=True)
            else:
                raise HostcallError(f"{type(message).__name__} is out of turn")
        except BlockingIOError:
            pass
        except ConnectionError:
            self._hang_up(peer)
        except (HostcallError, msgspec.DecodeError, UnicodeError, OSError, RuntimeError) as error:
            log.warning("attach refused", uid=peer.uid, reason=str(error)[:1000])
            self._answer(peer, attach.Refusal(str(error)[:1000]))
        finally:
            for descriptor in descriptors:
                os.close(descriptor)

    def _welcome(self, peer: _Peer, hello: attach.Hello, descriptors: list[int]) -> None:
        _check(hello, descriptors)
        if hello.uuid is not None:
            attached = self._attachments.readmit(hello.uuid, peer.uid, *descriptors)
        elif signals(peer.connection.fileno(), select.POLLHUP):  # it gave up while it was queued
            return self._hang_up(peer)
        else:
            attached = self._attachments.admit(
                hello, _pid_of(descriptors[0]), peer.uid, descriptors[0]
            )
        if attached is None:
            return self._answer(peer, attach.Goodbye())
        peer.attached, attached.farewell = attached, lambda: self._answer(peer, attach.Goodbye())
        welcome = attach.encode(attach.Welcome(attached.job.id, attached.job.record.uuid))
        socket.send_fds(peer.connection, [welcome], [] if hello.uuid else [attached.memfd])

    def _answer(self, peer: _Peer, last: attach.Goodbye | attach.Refusal) -> None:
        with contextlib.suppress(OSError):
            peer.connection.send(attach.encode(last))
        self._hang_up(peer)

    def _hang_up(self, peer: _Peer) -> None:
        if self._peers.pop(peer.connection, None):
            self._counts[peer.uid] -= 1
            self._loop.remove_reader(peer.connection)
            peer.connection.close()
            peer.attached = None


def _check(hello: attach.Hello, descriptors: list[int]) -> None:
    if not layout.MIN_SHIFT <= hello.identity.shift <= layout.MAX_SHIFT:
        raise HostcallError("the ring size is out of range")
    if len(descriptors) != (1 if hello.uuid is None else 2):
        raise HostcallError("the job sent the wrong descriptors")
    if not os.readlink(f"/proc/self/fd/{descriptors[0]}").startswith(
        ("anon_inode:[pidfd", "pidfd")
    ):
        raise HostcallError("the job sent no pidfd")


def _pid_of(pidfd: int) -> int:
    """Not the peer's, which may be a companion. Zero if it is in a namespace that we cannot see."""
    with open(f"/proc/self/fdinfo/{pidfd}") as about:
        return max([0, *(int(line[4:]) for line in about if line.startswith("Pid:"))])
