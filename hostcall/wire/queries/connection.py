"""A client's connection to the control socket. It follows the daemon across restarts."""

import contextlib
import itertools
import time
import weakref
import zlib
from typing import TypeVar

import msgspec
import zmq

from hostcall.errors import HostcallError
from hostcall.wire.homes import launcher
from hostcall.wire.homes.home import CONTROL_SOCKET, Home, SocketDirectory
from hostcall.wire.queries import control, remote

T = TypeVar("T")

_MAX_RESTARTS = 3  # for one request, which may itself be what kills the daemon
_LISTING_ATTEMPTS = 5
_decode_reply = msgspec.msgpack.Decoder(control.Reply).decode


class Connection:
    """Sends requests and matches their replies, for one thread at a time. It waits `patience` for
    a daemon, and `timeout` for a reply."""

    def __init__(self, place: Home | remote.Remote, patience: float, timeout: float) -> None:
        self.place = place
        self._has_connected = False
        self._patience = patience
        self._timeout = timeout
        self._ids = itertools.count(1)
        self._pending: dict[int, bytes] = {}
        self._replies: dict[int, tuple[control.Reply, list[zmq.Frame]]] = {}
        self._resources: weakref.finalize[[], Connection] | None = None

    def one(self, request: control.Request, kind: type[T], skip: int = 0) -> T:
        body, _ = self.receive(self.send(request, skip))
        return msgspec.msgpack.decode(body, type=kind)

    def rows(self, request: control.Request, kind: type[T]) -> list[T]:
        for _ in range(_LISTING_ATTEMPTS):
            if (rows := self._consistent_rows(request, kind)) is not None:
                return rows
        raise HostcallError("the list keeps changing while it is read: ask for a shorter one")

    def send(self, request: control.Request, skip: int = 0) -> int:
        """Returns a ticket for `receive` or `forget`."""
        ticket = next(self._ids)
        try:
            raw = msgspec.Raw(msgspec.msgpack.encode(request))
        except (OverflowError, UnicodeError) as error:
            raise HostcallError(f"cannot ask that: {error}") from None
        data = msgspec.msgpack.encode(control.Envelope(control.VERSION, ticket, raw, skip))
        if len(data) > control.MAX_REQUEST_BYTES:
            raise HostcallError(f"the request is over {control.MAX_REQUEST_BYTES:,} bytes")
        if self._resources is None:
            self._connect()
        self._pending[ticket] = data
        self._socket.send(data)
        return ticket

    def receive(self, ticket: int, wait: float = 0.0) -> tuple[msgspec.Raw, list[zmq.Frame]]:
        """The reply's body and further frames. `wait` is the time that the request lets pass."""
        try:
            self._await(ticket, self._timeout + wait)
            reply, frames = self._replies[ticket]
        finally:
            self.forget(ticket)
        if reply.error is None:
            return reply.body, frames
        raise HostcallError(reply.error)

    def forget(self, ticket: int) -> None:
        self._pending.pop(ticket, None)
        self._replies.pop(ticket, None)

    def close(self) -> None:
        if self._resources is not None:
            self._resources()
            self._resources = None

    def _consistent_rows(self, request: control.Request, kind: type[T]) -> list[T] | None:
        """All the pieces of a list. None if the daemon makes it anew, and it begins differently."""
        rows: list[T] = []
        crc = 0
        decode = msgspec.msgpack.Decoder(kind).decode
        while True:
            piece = self.one(request, control.Rows, len(rows))
            if piece.skipped_crc != crc:
                return None
            rows += map(decode, piece.rows)
            if not piece.more:
                return rows
            for row in piece.rows:
                crc = zlib.crc32(row, crc)

    def _await(self, ticket: int, timeout: float) -> None:
        deadline = time.monotonic() + timeout
        restarts = 0
        while ticket not in self._replies:
            if self._resources is None:
                self._connect()
                deadline = time.monotonic() + timeout
            ready = dict(self._poller.poll(max(int((deadline - time.monotonic()) * 1000), 0)))
            if self._socket in ready:
                first, *frames = self._socket.recv_multipart(copy=False)
                reply = _decode_reply(first.bytes)
                if self._pending.pop(reply.id, None) is not None:
                    self._replies[reply.id] = (reply, frames)
            elif not ready:
                raise HostcallError(
                    f"the daemon at {self.place} has not answered for {timeout:g} s: "
                    "see whether it is stopped"
                )
            else:
                self.close()
                if (restarts := restarts + 1) > _MAX_RESTARTS:
                    raise HostcallError(f"the daemon at {self.place} keeps dying: see its log")

    def _connect(self) -> None:
        with contextlib.ExitStack() as stack:
            context = zmq.Context()
            stack.callback(context.destroy, linger=0)
            self._socket = context.socket(zmq.DEALER)
            stack.callback(self._socket.close, linger=0)
            self._poller = zmq.Poller()
            self._poller.register(self._socket, zmq.POLLIN)
            # ZeroMQ hides a peer's death, so something else must become readable at it.
            if isinstance(self.place, Home):
                attach_socket = stack.enter_context(launcher.dial(self.place, self._patience))
                directory = stack.enter_context(contextlib.closing(SocketDirectory(self.place)))
                self._socket.connect(f"ipc://{directory.address(CONTROL_SOCKET)}")
                self._poller.register(attach_socket.fileno(), zmq.POLLIN)
            else:
                events = remote.connect(
                    self._socket, self.place, self._patience, self._has_connected
                )
                stack.callback(events.close, linger=0)
                self._poller.register(events, zmq.POLLIN)
            # Left to the collector, a context could wait for ever for sockets that go after it.
            self._resources = weakref.finalize(self, stack.pop_all().close)
            self._resources.atexit = False
            self._has_connected = True
        for data in self._pending.values():
            self._socket.send(data)
