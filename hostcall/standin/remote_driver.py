"""The program's driver and C library, which threads of the stand-in call for the companion.
native/companion.cpp is the other side."""

from __future__ import annotations

import contextlib
import io
import mmap
import os
import queue
import socket
import struct
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import NoReturn

from hostcall.core.run_settings import requested
from hostcall.driver import Argument, Driver
from hostcall.errors import HostcallError
from hostcall.instrument.fatbin import Read
from hostcall.wire import runs

_REQUEST = struct.Struct("<64sQ12QII")
_ENDING_SECONDS = 0.5  # from the closing of a process's sockets until it has gone

before_leaving: list[Callable[[], None]] = []  # none may call the driver


def leave() -> NoReturn:
    """When the program has ended, which the daemon sees for itself."""
    with contextlib.suppress(Exception):
        for function in before_leaving:
            function()
    if requested.exact:
        time.sleep(_ENDING_SECONDS)
        runs.remove_dump_pipes(os.environ.get(runs.REPORT_VARIABLE, os.devnull))
    os._exit(0)


def receive(channel: socket.socket, size: int) -> bytes:
    pieces = []
    with contextlib.suppress(OSError):
        while size and (piece := channel.recv(size, socket.MSG_WAITALL)):
            pieces.append(piece)
            size -= len(piece)
    if size:
        leave()
    return b"".join(pieces)


class RemoteDriver(Driver):
    """Each channel has a thread there, so a call that blocks holds up no other. The main thread
    only answers messages, and its calls go to the thread that has sent one, over `stand_in`."""

    def __init__(
        self, stand_in: socket.socket, channels: queue.SimpleQueue[socket.socket], context: int = 0
    ) -> None:
        self._stand_in = stand_in
        self._channels = channels
        self._context = context

    def within(self, context: int) -> RemoteDriver:
        """The same driver, with that context current for every call."""
        return RemoteDriver(self._stand_in, self._channels, context)

    def answer(self, data: bytes) -> None:
        """Ends the calls for a message."""
        self._stand_in.sendall(bytes(_REQUEST.size) + data)

    def invoke(self, name: str, *arguments: Argument) -> int:
        if threading.current_thread() is threading.main_thread():
            return _invoke(self._stand_in, name, self._context, arguments)
        channel = self._channels.get()
        try:
            return _invoke(channel, name, self._context, arguments)
        finally:
            self._channels.put(channel)

    def error_name(self, status: int) -> str:
        """The program may have found a driver that this process would not."""
        address, name = bytearray(8), bytearray(100)
        if not self.status("cuGetErrorName", status, address):
            self.invoke("strncpy", name, int.from_bytes(address, "little"), len(name))
        return name.rstrip(b"\0").decode() or f"error {status}"

    def map(self, descriptor: int, size: int) -> int:
        """Maps a file of the companion's there, and returns its address."""
        with self._opened(f"/proc/{os.getpid()}/fd/{descriptor}", os.O_RDWR) as there:
            access = (mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED)
            address = self.invoke("mmap", 0, size, *access, there, 0)
        if address >= 2**63:
            raise HostcallError("the program cannot map the memory that it shares with hostcall")
        self.invoke("madvise", address, size, mmap.MADV_DONTFORK)
        return address

    @contextlib.contextmanager
    def reading(self, path: str | bytes) -> Iterator[Read]:
        """Reads a file as the program would. In its /proc/self/mem, a bad address is no crash."""

        def read(position: int, size: int) -> bytes:
            data = bytearray(size)
            count = self.invoke("pread", there, data, size, position)
            return bytes(data[:count]) if count <= size else b""

        with self._opened(path, os.O_RDONLY) as there:
            yield read

    @contextlib.contextmanager
    def _opened(self, path: str | bytes, flags: int) -> Iterator[int]:
        there = self.status("open", os.fsencode(path), flags | os.O_CLOEXEC | os.O_NONBLOCK)
        if there >= 2**31:
            raise HostcallError(f"the program cannot open {os.fsdecode(path)}")
        try:
            yield there
        finally:
            self.invoke("close", there)


def _invoke(channel: socket.socket, name: str, context: int, arguments: Sequence[Argument]) -> int:
    words = [a % 2**64 if isinstance(a, int) else len(a) for a in arguments]
    buffers = {at: a for at, a in enumerate(arguments) if not isinstance(a, int)}
    sent = {at: a for at, a in buffers.items() if a != bytes(len(a))}  # zeros need not go there
    results = [at for at, a in buffers.items() if at not in sent or isinstance(a, bytearray)]
    masks = (sum(1 << at for at in chosen) for chosen in (sent, results))
    request = _REQUEST.pack(name.encode(), context, *words, *[0] * (12 - len(words)), *masks)
    with contextlib.suppress(OSError):
        channel.sendall(b"".join([request, *sent.values()]))
    result = int.from_bytes(receive(channel, 8), "little")
    for at in results:
        data = receive(channel, words[at])
        if isinstance(argument := arguments[at], bytearray):
            argument[:] = data
    return result


class StandardOutput(io.TextIOBase):
    """The program's, through its own buffer."""

    def __init__(self, driver: RemoteDriver) -> None:
        self._driver = driver

    def write(self, text: str) -> int:
        data = text.encode()
        if not self._driver.invoke("echo", data, len(data)):
            raise OSError("the program's standard output is closed")
        return len(text)


class StandardError(io.TextIOBase):
    """The program's as it is now, which a test runner may have redirected."""

    def __init__(self, driver: RemoteDriver) -> None:
        self._driver = driver

    def write(self, text: str) -> int:
        data = text.encode(errors="backslashreplace")
        while data and 0 < (count := self._driver.invoke("write", 2, data, len(data))) < 2**63:
            data = data[count:]
        return len(text)
