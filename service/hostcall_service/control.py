"""The control sockets: ZeroMQ ROUTERs that decode requests and encode their answers."""

from __future__ import annotations

import asyncio
import collections
import os
import socket
from collections.abc import Callable
from typing import Any

import msgspec
import structlog
import zmq

from hostcall.errors import HostcallError
from hostcall.text import size
from hostcall.wire import control
from hostcall_service import gate
from hostcall_service.config import Config
from hostcall_service.queries import Queries

_QUEUED_REPLIES = 1024  # for one client; a client that reads none loses the rest
_OPEN_REQUESTS = 1024  # of one user
_UNREAD_BYTES = 256 << 20  # of replies that one user's clients have not taken
_TRACKED_BYTES = 16 << 10  # tracking a smaller reply would cost more than it
_decode_envelope = msgspec.msgpack.Decoder(control.Envelope).decode
_decode_request = msgspec.msgpack.Decoder(control.AnyRequest).decode
_encode = msgspec.msgpack.encode

log = structlog.get_logger()


class _Caller:
    """What one user's clients hold of the daemon."""

    def __init__(self) -> None:
        self.requests = 0
        self.replies: list[tuple[zmq.MessageTracker, int]] = []

    def check(self) -> None:
        if self.requests > _OPEN_REQUESTS:
            raise HostcallError(f"you have over {_OPEN_REQUESTS:,} requests open")

    def check_unread(self) -> None:
        self.replies = [reply for reply in self.replies if not reply[0].done]
        if sum(size for _, size in self.replies) > _UNREAD_BYTES:
            raise HostcallError(
                f"your clients have left {size(_UNREAD_BYTES)} unread: end the one that is stopped"
            )


class ControlServer:
    def __init__(self, queries: Queries, config: Config) -> None:
        self._queries, self._config = queries, config
        self._context = zmq.Context()
        self._sockets: list[zmq.Socket[bytes]] = []
        self._used = False
        self._answering: set[asyncio.Task[None]] = set()
        self._callers = collections.defaultdict[int, _Caller](_Caller)
        self._loop = asyncio.get_running_loop()

    def serve_ipc(self, listener: socket.socket) -> None:
        router = self._router(_peer_uid)
        router.set(zmq.USE_FD, os.dup(listener.fileno()))
        router.bind("ipc://control")  # with a descriptor, the name is not used

    def serve_tcp(self) -> None:
        handler = self._context.socket(zmq.REP)
        handler.bind(gate.ENDPOINT)  # first, or every key would be let in
        allowed = dict(self._config.tcp_allow)
        self._listen(handler, lambda frames: gate.answer(handler, frames, allowed))
        gate.bind(self._router(gate.uid_of), self._config)

    def used(self) -> bool:
        """Whether a request has been open since the last call."""
        used, self._used = self._used, bool(self._answering)
        return used or self._used

    def close(self) -> None:
        for listening in self._sockets:
            self._loop.remove_reader(listening.fileno())
        for task in self._answering:
            task.cancel()
        self._context.destroy(linger=0)

    def _router(self, identify: Callable[[Any], int]) -> zmq.Socket[bytes]:
        router = self._context.socket(zmq.ROUTER)
        router.set(zmq.MAXMSGSIZE, control.MAX_REQUEST_BYTES)
        router.set(zmq.SNDHWM, _QUEUED_REPLIES)
        router.set(zmq.RCVHWM, 64)

        def take(frames: list[zmq.Frame]) -> None:
            self._used = True
            task = asyncio.create_task(self._answer(router, frames, identify(frames[1])))
            self._answering.add(task)
            task.add_done_callback(self._answering.discard)
            task.add_done_callback(lambda _: look())

        look = self._listen(router, take)
        return router

    def _listen(
        self, source: zmq.Socket[bytes], take: Callable[[list[zmq.Frame]], None]
    ) -> Callable[[], None]:
        """The descriptor only signals a change, so what this returns must follow every use of the
        socket. It takes one message at a time, so that a flood cannot hold up the answers."""

        def look() -> None:
            if not source.closed and int(source.get(zmq.EVENTS)) & zmq.POLLIN:
                self._loop.call_soon(look)
                take(source.recv_multipart(copy=False))

        self._sockets.append(source)
        self._loop.add_reader(source.fileno(), look)
        self._loop.call_soon(look)
        return look

    async def _answer(self, router: zmq.Socket[bytes], frames: list[zmq.Frame], uid: int) -> None:
        caller, ticket, error, extra = self._callers[uid], 0, None, list[bytes]()
        caller.requests += 1
        try:
            if len(frames) != 2:
                raise HostcallError("a request is one frame")
            envelope = _decode_envelope(frames[1].bytes)
            ticket = envelope.id
            caller.check()
            self._check(envelope, len(frames[1]))
            body = await self._queries.answer(_decode_request(envelope.request), uid, envelope.skip)
            if isinstance(body, tuple):
                body, *extra = body
            encoded = _encode(body)
            if len(encoded) + sum(map(len, extra)) >= _TRACKED_BYTES:
                caller.check_unread()
        except (msgspec.DecodeError, UnicodeError, RecursionError) as problem:
            error = f"the request is malformed: {problem}"
        except HostcallError as problem:
            error = str(problem)
        except Exception as problem:
            log.exception("request failed")
            error = f"the daemon failed ({problem}): `hostcall logs` has the details"
        finally:
            caller.requests -= 1
        if error is not None:
            encoded, extra, error = _encode(None), [], error[:2000]
        parts: list[Any] = [_encode(control.Reply(ticket, error, msgspec.Raw(encoded))), *extra]
        if (total := sum(map(len, parts))) >= _TRACKED_BYTES:
            largest = max(range(len(parts)), key=lambda index: len(parts[index]))
            parts[largest] = zmq.Frame(parts[largest], copy=False, track=True)
            caller.replies.append((parts[largest].tracker, total))
        router.send_multipart([frames[0], *parts], copy=False)  # a ROUTER never blocks

    def _check(self, envelope: control.Envelope, length: int) -> None:
        if envelope.version != control.VERSION:
            raise HostcallError(
                f"the client speaks version {envelope.version} and the daemon "
                f"{control.VERSION}: install the same hostcall for both"
            )
        if length > self._config.request_bytes:
            limit = size(self._config.request_bytes)
            raise HostcallError(f"the request is over {limit}, the daemon's request_bytes")


def _peer_uid(frame: Any) -> int:
    """On ipc, ZeroMQ ends the address with the peer's uid, gid and pid."""
    return int(frame.get("Peer-Address").split(":")[-3])
