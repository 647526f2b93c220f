"""ZeroMQ's wire protocol (ZMTP 3.0, its RFC 23), as much as a client on the Unix socket needs.

The library is not used here, since it holds a message of any number of frames until the last one
has come, and aborts the process when it has no descriptor to accept a connection with."""

from __future__ import annotations

import asyncio
import contextlib
import socket
import struct
from collections.abc import AsyncIterator, Sequence

from hostcall.wire.homes.home import credentials
from hostcall.wire.queries import control

_MORE, _LONG, _COMMAND = 1, 2, 4  # a frame's flags
# A signature, the version, and the security mechanism, which is none.
_GREETING = struct.pack("B8xBBB20s32x", 0xFF, 0x7F, 3, 0, b"NULL")
_READY = b"\x05READY\x0bSocket-Type\x00\x00\x00\x06ROUTER"
_PING = b"\x04PING"
_PONG = b"\x04PONG"
_READ_BYTES = 4096
_COPIED_BYTES = 16 << 10  # a smaller frame is cheaper to copy than to send by itself
_SEND_BUFFER_BYTES = 1 << 20  # fewer turns of the event loop for a page, if the system allows it


class UnixLink:
    """The daemon's end of one client's connection. It holds one frame of input at most."""

    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection
        self._uid = credentials(connection)[1]
        self._loop = asyncio.get_running_loop()
        self._input = bytearray()
        self._sending = asyncio.Lock()

    @classmethod
    @contextlib.asynccontextmanager
    async def open(cls, connection: socket.socket) -> AsyncIterator[UnixLink]:
        link = cls(connection)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SEND_BUFFER_BYTES)
        await link._greet()
        try:
            yield link
        finally:
            # A send that is waiting must fail and leave the loop before the socket is closed.
            connection.shutdown(socket.SHUT_RDWR)
            async with link._sending:
                pass

    async def receive(self) -> tuple[int, bytes | None]:
        several = False
        while True:
            flags, body = await self._read_frame()
            if flags & _COMMAND:
                if body.startswith(_PING):  # and then two bytes of time, and what to send back
                    await self._send_frames([(_COMMAND, _PONG + body[len(_PING) + 2 :])])
            elif flags & _MORE:
                several = True
            else:
                return self._uid, None if several else body

    async def send(self, frames: Sequence[bytes]) -> None:
        await self._send_frames([*((_MORE, frame) for frame in frames[:-1]), (0, frames[-1])])

    async def _greet(self) -> None:
        await self._loop.sock_sendall(self._connection, _GREETING)
        theirs = await self._read(len(_GREETING))
        if theirs[0] != 0xFF or theirs[10] < 3 or theirs[12:32] != _GREETING[12:32]:
            raise ConnectionError("the client does not speak ZMTP 3 without security")
        await self._send_frames([(_COMMAND, _READY)])

    async def _read_frame(self) -> tuple[int, bytes]:
        flags, size = await self._read(2)
        if flags & _LONG:
            size = size << 56 | int.from_bytes(await self._read(7), "big")
        if size > control.MAX_REQUEST_BYTES:
            raise ConnectionError("the client's frame is too large")
        return flags, await self._read(size)

    async def _read(self, size: int) -> bytes:
        while (missing := size - len(self._input)) > 0:
            await asyncio.sleep(0)  # or a client that never pauses would keep the loop to itself
            self._input += await self._loop.sock_recv(self._connection, max(missing, _READ_BYTES))
            if size - len(self._input) == missing:
                raise ConnectionError("the client has hung up")
        taken = bytes(self._input[:size])
        del self._input[:size]
        return taken

    async def _send_frames(self, frames: Sequence[tuple[int, bytes]]) -> None:
        async with self._sending:
            gathered = b""
            for flags, body in frames:
                if len(body) < 256:
                    gathered += struct.pack("BB", flags, len(body))
                else:
                    gathered += struct.pack(">BQ", flags | _LONG, len(body))
                if len(body) < _COPIED_BYTES:
                    gathered += body
                else:
                    await self._loop.sock_sendall(self._connection, gathered)
                    await self._loop.sock_sendall(self._connection, body)
                    gathered = b""
            if gathered:
                await self._loop.sock_sendall(self._connection, gathered)
