"""The program's driver and C library, which threads of the interposer call for the companion.
native/companion/remote_calls.cpp is the other side."""

from __future__ import annotations

import contextlib
import functools
import io
import mmap
import os
import queue
import socket
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import NoReturn

from hostcall.core.run_settings import requested
from hostcall.driver import Argument, Driver
from hostcall.errors import HostcallError
from hostcall.instrument.fatbin import Read
from hostcall.system import processes
from hostcall.wire.jobs import runs
from hostcall.wire.layouts.headers import fields_of, struct_of

_REQUEST = struct_of("RemoteCall", ("name", "context", "words", "sent", "results"))
NO_MORE_CALLS = bytes(_REQUEST.size)  # which an answer follows
_WORDS = fields_of("RemoteCall")["words"].items
_ENDING_SECONDS = 0.5  # from the closing of a process's sockets until it has gone

before_leaving: list[Callable[[], None]] = []  # last first, and none may call the driver
_leaving = threading.RLock()  # the first thread keeps it


def leave() -> NoReturn:
    """When the program has ended, which the daemon sees for itself."""
    _leaving.acquire()
    while before_leaving:
        with contextlib.suppress(Exception):
            before_leaving.pop()()
    if requested.exact:
        time.sleep(_ENDING_SECONDS)
        runs.remove_dump_pipes(os.environ.get(runs.EXACT_VARIABLE, os.devnull))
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


class Channels:
    """The sockets that calls go over. A thread that answers a message uses its connection, so the
    calls are made by the thread that waits. Any other gets a channel with a thread of the
    interposer's at its end, so a call that blocks holds up no other."""

    def __init__(self, sockets: socket.socket) -> None:
        self._sockets = sockets
        self._idle = queue.SimpleQueue[socket.socket]()
        self._own = threading.local()

    def use_in_this_thread(self, connection: socket.socket) -> None:
        self._own.connection = connection

    @contextlib.contextmanager
    def taking(self) -> Iterator[socket.socket]:
        if connection := getattr(self._own, "connection", None):
            yield connection
            return
        try:
            channel = self._idle.get_nowait()
        except queue.Empty:
            channel = self._open()
        try:
            yield channel
        finally:
            self._idle.put(channel)

    def _open(self) -> socket.socket:
        ours, theirs = socket.socketpair()
        with theirs:
            try:
                socket.send_fds(self._sockets, [b"\0"], [theirs.fileno()])
            except OSError:
                leave()
        if not ours.recv(1):
            raise HostcallError("the program is at its limit of threads or of open files")
        return ours


class RemoteDriver(Driver):
    """With `context` current for every call, if one is given."""

    def __init__(self, channels: Channels, context: int = 0) -> None:
        self._channels = channels
        self._context = context

    def within(self, context: int) -> RemoteDriver:
        return RemoteDriver(self._channels, context)

    def invoke(self, name: str, *arguments: Argument) -> int:
        with self._channels.taking() as channel:
            return _invoke(channel, name, self._context, arguments)

    def map(self, descriptor: int, size: int) -> int:
        """Maps a file of the companion's there, and returns its address."""
        with self._opened(processes.path_for_others(descriptor), os.O_RDWR) as there:
            access = (mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED)
            address = self.invoke("mmap", 0, size, *access, there, 0)
        if address >= 2**63:
            raise HostcallError("the program cannot map the memory that it shares with hostcall")
        self.invoke("madvise", address, size, mmap.MADV_DONTFORK)
        return address

    def take_descriptor(self, there: int) -> int:
        """Moves one of the program's descriptors to the companion."""
        with self._channels.taking() as channel:
            channel.sendall(_request("give_descriptor", 0, [there]))
            _, taken, *_ = socket.recv_fds(channel, 1, 1)
        if not taken:
            raise HostcallError("hostcall is at its limit of open files")
        os.set_inheritable(taken[0], False)
        return taken[0]

    def read_memory(self, address: int, size: int) -> bytes:
        """For an image, with fewer copies than `reading` makes. It ends at a bad address."""
        with self._channels.taking() as channel:
            with contextlib.suppress(OSError):
                channel.sendall(_request("send_memory", 0, [address % 2**64, size]))
            data = receive(channel, size)
            return data[: int.from_bytes(receive(channel, 8), "little")]

    @contextlib.contextmanager
    def reading(self, path: str | bytes) -> Iterator[Read]:
        """Reads a file as the program would. In its /proc/self/mem, a bad address is no crash."""

        def read(position: int, size: int) -> bytes:
            data = bytearray(size)
            count = self.invoke("pread", there, data, size, position)
            return bytes(data[:count]) if count <= size else b""

        with self._opened(path, os.O_RDONLY) as there:
            yield read

    def open(self, path: str | bytes, flags: int) -> int:
        """Returns a descriptor of the program's."""
        there = self.status("open", os.fsencode(path), flags | os.O_CLOEXEC | os.O_NONBLOCK)
        if there >= 2**31:
            raise HostcallError(f"the program cannot open {os.fsdecode(path)}")
        return there

    @contextlib.contextmanager
    def _opened(self, path: str | bytes, flags: int) -> Iterator[int]:
        there = self.open(path, flags)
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
    with contextlib.suppress(OSError):
        for piece in (_request(name, context, words, *masks), *sent.values()):
            channel.sendall(piece)
    result = int.from_bytes(receive(channel, 8), "little")
    for at in results:
        data = receive(channel, words[at])
        if isinstance(argument := arguments[at], bytearray):
            argument[:] = data
    return result


def _request(name: str, context: int, words: list[int], sent: int = 0, results: int = 0) -> bytes:
    padding = [0] * (_WORDS - len(words))
    return _REQUEST.pack(name.encode(), context, *words, *padding, sent, results)


class StandardOutput(io.TextIOBase):
    """The program's, through its own buffer."""

    def __init__(self, driver: RemoteDriver) -> None:
        self._driver = driver

    def write(self, text: str) -> int:
        data = text.encode()
        if not self._driver.invoke("hostcall_write_stdout", data, len(data)):
            raise OSError("the program's standard output is closed")
        return len(text)


class StandardError(io.TextIOBase):
    """The program's as it is now, which a test runner may have redirected."""

    def __init__(self, driver: RemoteDriver) -> None:
        self._driver = driver

    def write(self, text: str) -> int:
        data = text.encode(errors="backslashreplace")
        write = functools.partial(self._driver.invoke, "write_without_signal", 2)
        while data and 0 < (count := write(data, len(data))) < 2**63:
            data = data[count:]
        return len(text)
