"""The control socket: a ZeroMQ ROUTER that decodes requests and encodes their answers."""

from __future__ import annotations

import asyncio
import os
from typing import Any

import msgspec
import structlog
import zmq

from hostcall.errors import HostcallError
from hostcall.wire import control
from hostcall.wire.home import CONTROL_SOCKET, SocketDirectory
from hostcall_service.queries import Queries

_QUEUED_REPLIES = 64  # for one client; a client that reads none loses the rest
_decode_envelope = msgspec.msgpack.Decoder(control.Envelope).decode
_decode_request = msgspec.msgpack.Decoder(control.AnyRequest).decode
_encode = msgspec.msgpack.encode

log = structlog.get_logger()


class ControlServer:
    def __init__(self, directory: SocketDirectory, queries: Queries, shared: bool) -> None:
        self._queries = queries
        self._context = zmq.Context()
        self._socket = self._context.socket(zmq.ROUTER)
        self._socket.set(zmq.MAXMSGSIZE, control.MAX_REQUEST_BYTES)
        self._socket.set(zmq.SNDHWM, _QUEUED_REPLIES)
        address = directory.address(CONTROL_SOCKET)
        try:
            self._socket.bind(f"ipc://{address}")
        except zmq.ZMQError as error:
            self._context.destroy(linger=0)
            raise HostcallError(f"cannot make the control socket: {error}") from None
        os.chmod(address, 0o666 if shared else 0o600)
        self._used = False
        self._answering: set[asyncio.Task[None]] = set()
        self._loop = asyncio.get_running_loop()
        self._loop.add_reader(self._socket.fileno(), self._receive)
        self._receive()

    def used(self) -> bool:
        """Whether a request has been open since the last call."""
        used, self._used = self._used, bool(self._answering)
        return used or self._used

    def close(self) -> None:
        self._loop.remove_reader(self._socket.fileno())
        for task in self._answering:
            task.cancel()
        self._context.destroy(linger=0)

    def _receive(self) -> None:
        """The descriptor only signals a change, so this must also follow every use of the socket.
        One request at a time, so that a flood cannot keep the loop from their answers."""
        if self._socket.closed or not int(self._socket.get(zmq.EVENTS)) & zmq.POLLIN:
            return
        sender, *frames = self._socket.recv_multipart(copy=False)
        self._used = True
        task = asyncio.create_task(self._answer(sender, frames))
        self._answering.add(task)
        task.add_done_callback(self._answering.discard)
        self._loop.call_soon(self._receive)

    async def _answer(self, sender: zmq.Frame, frames: list[zmq.Frame]) -> None:
        ticket, error, body, extra = 0, None, None, []
        try:
            if len(frames) != 1:
                raise HostcallError("a request is one frame")
            envelope = _decode_envelope(frames[0].bytes)
            ticket = envelope.id
            if envelope.version != control.VERSION:
                raise HostcallError(
                    f"the client speaks version {envelope.version} and the daemon "
                    f"{control.VERSION}: install the same hostcall for both"
                )
            body = await self._queries.answer(_decode_request(envelope.request), _uid(frames[0]))
            if isinstance(body, tuple):
                body, *extra = body
            elif isinstance(body, list):
                body = _rows(body, envelope.skip)
            encoded = _encode(body)
        except (msgspec.DecodeError, UnicodeError, RecursionError) as problem:
            error = f"the request is malformed: {problem}"
        except HostcallError as problem:
            error = str(problem)
        except Exception as problem:
            log.exception("request failed")
            error = f"the daemon failed ({problem}): `hostcall logs` has the details"
        if error is not None:
            encoded, extra = _encode(None), []
        reply = _encode(control.Reply(ticket, error, msgspec.Raw(encoded)))
        self._socket.send_multipart([sender, reply, *extra], copy=False)  # a ROUTER never blocks
        self._receive()


def _uid(frame: Any) -> int:
    """On ipc, ZeroMQ ends the address with the peer's uid, gid and pid."""
    return int(frame.get("Peer-Address").split(":")[-3])


def _rows(rows: list[object], skip: int) -> control.Rows:
    taken, size = list[msgspec.Raw](), 0
    for row in rows[skip:]:
        data = _encode(row)
        if taken and (size := size + len(data)) > control.MAX_REPLY_BYTES - (256 << 10):
            return control.Rows(taken, more=True)
        taken.append(msgspec.Raw(data))
    return control.Rows(taken, more=False)
