"""Taking connections from a listening socket, and refusing those that the daemon cannot afford."""

from __future__ import annotations

import asyncio
import collections
import contextlib
import os
import resource
import socket
import time
from collections.abc import Callable, Coroutine
from typing import Any

import structlog

from hostcall.wire.homes.home import credentials

USER_CONNECTIONS = 4096  # on each Unix socket. A job has up to three, and a client one.

_RESERVED_DESCRIPTORS = 256  # that no connection gets, so that attached jobs can open their files
_MOST_REFUSALS = 16  # newcomers that are told why at one time. Any more are just hung up on.
_REFUSAL_SECONDS = 2.0
_RETRY_SECONDS = 0.1
_LOG_SECONDS = 10.0  # between entries about refusals

# Is given a connection, and the reason to tell it if it is refused. It need not close it.
Handler = Callable[[socket.socket, str | None], Coroutine[Any, Any, None]]

log = structlog.get_logger()


def out_of_descriptors() -> str:
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return f"the daemon is at its limit of {limit:,} open files: end some jobs or clients"


class Acceptor:
    """Runs a handler for each connection to a listener. It admits `each` connections of one
    peer, which is a user on a Unix socket and a host on TCP, and `total` of all peers."""

    def __init__(
        self, listener: socket.socket, handler: Handler, each: int, total: int | None = None
    ) -> None:
        self._listener = listener
        self._handler = handler
        self._each = each
        self._total = total
        self._loop = asyncio.get_running_loop()
        self._admitted: set[asyncio.Task[None]] = set()
        self._refused: set[asyncio.Task[None]] = set()
        self._counts = collections.Counter[object]()
        self._spare: int | None = None  # a descriptor to give up, to refuse with when none is left
        self._logged = -_LOG_SECONDS
        self._closed = False
        self._listen()

    def close(self) -> None:
        self._closed = True
        self._loop.remove_reader(self._listener)
        self._release_spare()
        for task in self._admitted | self._refused:
            task.cancel()

    def _listen(self) -> None:
        if not self._closed:
            self._hold_spare()
            self._loop.add_reader(self._listener, self._accept)

    def _hold_spare(self) -> None:
        if self._spare is None and not self._closed:
            with contextlib.suppress(OSError):
                self._spare = os.dup(self._listener.fileno())

    def _release_spare(self) -> None:
        if self._spare is not None:
            os.close(self._spare)
            self._spare = None

    def _accept(self) -> None:
        self._hold_spare()
        try:
            self._start(*self._listener.accept(), refusal=None)
        except (BlockingIOError, ConnectionError):
            pass
        except OSError:
            self._accept_to_refuse()

    def _accept_to_refuse(self) -> None:
        self._release_spare()
        try:
            self._start(*self._listener.accept(), refusal=out_of_descriptors())
        except OSError:  # the listener stays readable, and would keep the loop spinning
            self._loop.remove_reader(self._listener)
            self._loop.call_later(_RETRY_SECONDS, self._listen)

    def _start(self, connection: socket.socket, address: Any, refusal: str | None) -> None:
        peer = credentials(connection)[1] if connection.family == socket.AF_UNIX else address[0]
        refusal = refusal or self._refusal_reason(connection, peer)
        if refusal and time.monotonic() - self._logged >= _LOG_SECONDS:
            self._logged = time.monotonic()
            log.warning("connection refused", peer=peer, reason=refusal)
        if refusal and len(self._refused) >= _MOST_REFUSALS:
            return connection.close()

        def finish(task: asyncio.Task[None]) -> None:
            connection.close()
            tasks.remove(task)
            self._counts[peer] -= 1
            if not self._counts[peer]:
                del self._counts[peer]
            self._hold_spare()

        connection.setblocking(False)
        task = self._loop.create_task(self._handle(connection, refusal))
        task.add_done_callback(finish)
        tasks = self._refused if refusal else self._admitted
        tasks.add(task)
        self._counts[peer] += 1

    def _refusal_reason(self, connection: socket.socket, peer: object) -> str | None:
        # The kernel hands out the lowest free number, so all below this one are in use.
        limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        if connection.fileno() >= limit - min(limit // 4, _RESERVED_DESCRIPTORS):
            return out_of_descriptors()
        if self._counts[peer] >= self._each:
            return f"you have {self._each:,} connections open: end some jobs or clients"
        if self._total is not None and len(self._admitted) >= self._total:
            return f"the daemon has {self._total:,} connections open on this port"
        return None

    async def _handle(self, connection: socket.socket, refusal: str | None) -> None:
        with contextlib.suppress(OSError):  # the peer has gone, or has taken too long
            async with asyncio.timeout(_REFUSAL_SECONDS if refusal else None):
                await self._handler(connection, refusal)
