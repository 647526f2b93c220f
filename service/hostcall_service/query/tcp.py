"""The TCP endpoint: CURVE proves a client's key, and tcp_allow names its user.

ZeroMQ does the cryptography, but would hold a message of any number of frames. So the daemon takes
each connection itself and relays it to a ZeroMQ socket of its own, counting what goes in."""

import asyncio
import contextlib
import functools
import os
import socket
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from typing import Any

import structlog
import zmq
import zmq.asyncio

from hostcall.wire.homes.home import credentials
from hostcall.wire.queries import control, remote
from hostcall_service.query.control_server import ControlServer
from hostcall_service.system import acceptor, listeners
from hostcall_service.system.config import Config

_HOST_CONNECTIONS = 256
_CONNECTIONS = 512
_ZAP_ENDPOINT = "inproc://zeromq.zap.01"  # where ZeroMQ asks about a key, as its RFC 27 has it
_CURVE_BYTES = 33  # that encryption adds to a frame
_RELAY_BYTES = 256 << 10
# What may go in while no request comes out: a few requests, and the buffers on their way.
_UNFINISHED_BYTES = 1 << 20
_CONNECT_SECONDS = 5.0

log = structlog.get_logger()


@contextlib.contextmanager
def serving(config: Config, server: ControlServer) -> Iterator[None]:
    assert config.tcp_address
    with (
        contextlib.closing(TcpEndpoint(config)) as endpoint,
        listeners.on_tcp("tcp_address", config.tcp_address, config.tcp_address.family) as listener,
    ):
        handler = functools.partial(server.serve, endpoint.open)
        accepting = acceptor.Acceptor(listener, handler, _HOST_CONNECTIONS, _CONNECTIONS)
        with contextlib.closing(accepting):
            yield


class TcpLink:
    """The daemon's end of one client's connection, behind the decryption."""

    def __init__(self, dealer: zmq.asyncio.Socket) -> None:
        self._dealer = dealer
        self._unfinished = 0

    def count_input(self, size: int) -> None:
        """Raises if too much has gone in since a message came out. Where one ends is encrypted."""
        self._unfinished += size
        if self._unfinished > _UNFINISHED_BYTES:
            raise ConnectionError("the client's message is too large")

    async def receive(self) -> tuple[int, bytes | None]:
        await asyncio.sleep(0)  # or a client that never pauses would keep the loop to itself
        frames: list[Any] = []
        while not frames:
            # After the handshake ZeroMQ queues a record of its own, which looks like a message.
            with contextlib.suppress(zmq.Again):
                frames = await self._dealer.recv_multipart(copy=False)
        self._unfinished = 0
        # What `TcpEndpoint` said of the key. A client cannot replace it with metadata of its own.
        uid = int(frames[0].get("User-Id"))
        return uid, frames[0].bytes if len(frames) == 1 else None

    async def send(self, frames: Sequence[bytes]) -> None:
        if self._dealer.closed:
            raise ConnectionError("the client has hung up")
        await self._dealer.send_multipart(frames, copy=False)


class TcpEndpoint:
    """Turns TCP connections into links, for the clients whose keys are allowed."""

    def __init__(self, config: Config) -> None:
        assert config.tcp_key_file
        self._secret = remote.read_secret(config.tcp_key_file)
        self._allowed = dict(config.tcp_allow)
        self._loop = asyncio.get_running_loop()
        self._context = zmq.asyncio.Context()
        questions = self._context.socket(zmq.REP)
        questions.bind(_ZAP_ENDPOINT)  # before any link, or every key would be let in
        self._checking = self._loop.create_task(self._check_keys(questions))

    def close(self) -> None:
        self._checking.cancel()
        self._context.destroy(linger=0)

    @contextlib.asynccontextmanager
    async def open(self, connection: socket.socket) -> AsyncIterator[TcpLink]:
        """Interrupts its block when the connection ends."""
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        cause: BaseException | None = None
        try:
            with self._context.socket(zmq.DEALER) as dealer:
                self._configure(dealer, connection.getpeername()[0])
                with await self._connect(dealer) as inner:
                    link = TcpLink(dealer)
                    async with asyncio.TaskGroup() as group:
                        relays = [
                            group.create_task(self._relay(connection, inner, link.count_input)),
                            group.create_task(self._relay(inner, connection)),
                        ]
                        yield link
                        for relay in relays:
                            relay.cancel()
        except* (OSError, zmq.ZMQError) as errors:
            cause = errors.exceptions[0]  # raised from here, early Python 3.11 would wrap it again
        if cause:
            raise ConnectionError(cause)

    def _configure(self, dealer: zmq.asyncio.Socket, host: str) -> None:
        dealer.set(zmq.LINGER, 0)
        dealer.set(zmq.CURVE_SECRETKEY, self._secret)
        dealer.set(zmq.CURVE_SERVER, 1)
        dealer.set(zmq.ZAP_DOMAIN, host.encode())  # for the log: ZeroMQ sees only the relay
        dealer.set(zmq.MAXMSGSIZE, control.MAX_REQUEST_BYTES + _CURVE_BYTES)
        dealer.set(zmq.RCVHWM, 4)  # its record of the handshake may keep one of them
        dealer.set(zmq.SNDHWM, 1)
        dealer.set(zmq.RECONNECT_IVL, -1)

    async def _connect(self, dealer: zmq.asyncio.Socket) -> socket.socket:
        """Returns a socket that the dealer has connected to. ZeroMQ must not be the one to accept,
        since it aborts if it has no descriptor."""
        with socket.socket(socket.AF_UNIX) as listener:
            listener.bind("")  # an abstract name of the kernel's choice
            listener.listen()
            listener.setblocking(False)
            dealer.connect(f"ipc://@{listener.getsockname()[1:].decode()}")
            async with asyncio.timeout(_CONNECT_SECONDS):
                inner, _ = await self._loop.sock_accept(listener)
        if credentials(inner)[0] != os.getpid():
            inner.close()
            raise ConnectionError("another process has connected to the relay")
        inner.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, control.MAX_REQUEST_BYTES // 2)
        return inner

    async def _relay(
        self,
        source: socket.socket,
        target: socket.socket,
        count: Callable[[int], None] | None = None,
    ) -> None:
        """Copies bytes across. Counted ones go in small pieces, so the count stays close to
        ZeroMQ's."""
        size = control.MAX_REQUEST_BYTES if count else _RELAY_BYTES
        while data := await self._loop.sock_recv(source, size):
            if count:
                count(len(data))
            await self._loop.sock_sendall(target, data)
            await asyncio.sleep(0)
        raise ConnectionError("the connection has ended")

    async def _check_keys(self, questions: zmq.asyncio.Socket) -> None:
        while True:
            version, request, host, _, _, mechanism, *keys = await questions.recv_multipart()
            key = keys[0] if mechanism == b"CURVE" else b""
            if key in self._allowed:
                verdict = [b"200", b"", b"%d" % self._allowed[key], b""]
            else:
                log.warning("key refused", address=host.decode(), key=key.hex())
                verdict = [b"400", b"", b"", b""]
            await questions.send_multipart([version, request, *verdict])
