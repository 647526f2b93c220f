"""The control sockets: decoding requests, encoding their answers, and what a client may hold."""

from __future__ import annotations

import asyncio
import collections
import contextlib
import itertools
import socket
from collections.abc import Callable, Sequence
from typing import Protocol

import msgspec
import structlog

from hostcall.errors import HostcallError
from hostcall.wire.queries import control
from hostcall.wording.text import size
from hostcall_service.query.handlers import Handlers
from hostcall_service.system.config import Config
from hostcall_service.system.home_watch import HomeWatch

# An open request counts as its length and this much more, for the task that answers it.
_TASK_BYTES = 2 << 10
_CONNECTION_REQUEST_BYTES = 1 << 20  # past it, the connection's further requests wait unread
_USER_REQUEST_BYTES = 4 << 20  # past it, they are refused
_CONNECTION_REPLIES = 2  # that are being made or sent at one time
_USER_UNREAD_BYTES = 256 << 20  # of replies that the user's clients have not taken
_SMALL_BYTES = 4 << 10  # a reply that is sent all the same
_decode_envelope = msgspec.msgpack.Decoder(control.Envelope).decode
_decode_request = msgspec.msgpack.Decoder(control.AnyRequest).decode
_encode = msgspec.msgpack.encode

log = structlog.get_logger()


class Link(Protocol):
    """A client's connection, as messages. Both methods raise OSError once it has ended."""

    async def receive(self) -> tuple[int, bytes | None]:
        """The sender's uid and the next message, which is None if it had several frames."""

    async def send(self, frames: Sequence[bytes]) -> None:
        """Waits while the client does not read."""


class _Client:
    """What one connection holds of the daemon."""

    def __init__(self, link: Link, number: int) -> None:
        self.link = link
        self.number = number
        self.request_bytes = 0
        self.answered = asyncio.Event()
        self.reply_slots = asyncio.Semaphore(_CONNECTION_REPLIES)


class ControlServer:
    """Answers the requests that come over links."""

    def __init__(self, handlers: Handlers, config: Config, home_watch: HomeWatch) -> None:
        self._handlers = handlers
        self._config = config
        self._home_watch = home_watch
        self._used = False
        self._numbers = itertools.count()
        self._answering: set[asyncio.Task[None]] = set()
        # What each user's clients hold of the daemon, by uid.
        self._request_bytes = collections.Counter[int]()
        self._unread_bytes = collections.Counter[int]()

    async def serve(
        self,
        open_link: Callable[[socket.socket], contextlib.AbstractAsyncContextManager[Link]],
        connection: socket.socket,
        refusal: str | None,
    ) -> None:
        """Answers requests until the connection ends. With a `refusal`, that is every answer."""
        async with open_link(connection) as link:
            client = _Client(link, next(self._numbers))
            while True:
                uid, message = await link.receive()
                self._used = True
                if refusal or self._request_bytes[uid] > _USER_REQUEST_BYTES:
                    reason = refusal or "you have too many requests open: end some clients"
                    await link.send(_failure(_ticket(message), reason))
                else:
                    self._start(client, uid, message)
                while client.request_bytes > _CONNECTION_REQUEST_BYTES:
                    client.answered.clear()
                    await client.answered.wait()

    def used(self) -> bool:
        """Whether a request has been open since the last call."""
        used = self._used
        self._used = bool(self._answering)
        return used or self._used

    def close(self) -> None:
        for task in self._answering:
            task.cancel()

    def _start(self, client: _Client, uid: int, message: bytes | None) -> None:
        """Answers in a task. It outlives its connection, since a worker's thread cannot be
        cancelled."""
        cost = len(message or b"") + _TASK_BYTES

        def finish(task: asyncio.Task[None]) -> None:
            self._answering.remove(task)
            self._request_bytes[uid] -= cost
            client.request_bytes -= cost
            client.answered.set()

        self._request_bytes[uid] += cost
        client.request_bytes += cost
        task = asyncio.create_task(self._answer(client, uid, message))
        task.add_done_callback(finish)
        self._answering.add(task)

    async def _answer(self, client: _Client, uid: int, message: bytes | None) -> None:
        ticket = 0
        try:
            if message is None:
                raise HostcallError("a request is one frame")
            envelope = _decode_envelope(message)
            ticket = envelope.id
            self._check(envelope, len(message))
            return await self._reply(client, uid, envelope)
        except (msgspec.DecodeError, UnicodeError, RecursionError) as problem:
            error = f"the request is malformed: {problem}"
        except HostcallError as problem:
            error = str(problem)
        except Exception as problem:
            log.exception("request failed")
            error = f"the daemon failed ({problem}): `hostcall logs` has the details"
        with contextlib.suppress(OSError):
            await client.link.send(_failure(ticket, error))

    def _check(self, envelope: control.Envelope, length: int) -> None:
        if envelope.version != control.VERSION:
            older = "client" if envelope.version < control.VERSION else "daemon"
            raise HostcallError(
                f"the client speaks protocol {envelope.version} and the daemon "
                f"{control.VERSION}: upgrade the {older}'s hostcall"
            )
        if length > self._config.request_bytes:
            limit = size(self._config.request_bytes)
            raise HostcallError(f"the request is over {limit}, the daemon's request_bytes")

    async def _reply(self, client: _Client, uid: int, envelope: control.Envelope) -> None:
        request = _decode_request(envelope.request)
        # A follower waits without a slot, so that it holds up no other request.
        if (
            isinstance(request, control.Read)
            and request.wait
            and not await self._handlers.await_news(request, uid)
        ):
            request = msgspec.structs.replace(request, wait=0.0)
        async with client.reply_slots:
            await self._send(client, uid, await self._make(client, uid, envelope, request))

    async def _make(
        self, client: _Client, uid: int, envelope: control.Envelope, request: control.AnyRequest
    ) -> list[bytes]:
        try:
            body = await self._handlers.answer(request, uid, envelope.skip, client.number)
        finally:
            self._home_watch.check()  # which would be the real cause of a failure
        extra: list[bytes] = []
        if isinstance(body, tuple):
            body, *extra = body
        return [_encode(control.Reply(envelope.id, None, msgspec.Raw(_encode(body)))), *extra]

    async def _send(self, client: _Client, uid: int, frames: list[bytes]) -> None:
        total = sum(map(len, frames))
        if total > _SMALL_BYTES and self._unread_bytes[uid] > _USER_UNREAD_BYTES:
            raise HostcallError(
                f"your clients have left {size(_USER_UNREAD_BYTES)} unread: "
                "end those that are stopped"
            )
        self._unread_bytes[uid] += total
        try:
            with contextlib.suppress(OSError):  # the client has gone
                await client.link.send(frames)
        finally:
            self._unread_bytes[uid] -= total


def _ticket(message: bytes | None) -> int:
    try:
        return _decode_envelope(message or b"").id
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        return 0


def _failure(ticket: int, error: str) -> list[bytes]:
    return [_encode(control.Reply(ticket, error[:2000], msgspec.Raw(_encode(None))))]
