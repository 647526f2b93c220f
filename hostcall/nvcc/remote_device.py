"""A GPU of another process, whose stub makes our calls there. native/stub.cpp is the other side."""

from __future__ import annotations

import contextlib
import mmap
import os
import queue
import socket
import struct
from collections.abc import Sequence
from contextlib import AbstractContextManager

from hostcall import _native
from hostcall.devices.gpu import GpuDevice
from hostcall.driver import RELAXED_CAPTURE, Argument, Driver
from hostcall.errors import HostcallError

_REQUEST = struct.Struct("<64s12QII")


def receive(channel: socket.socket, size: int) -> bytes:
    data = b""
    with contextlib.suppress(OSError):
        data = channel.recv(size, socket.MSG_WAITALL) if size else b""
    if len(data) < size:
        os._exit(0)  # the program has ended, and the daemon sees that for itself
    return data


class RemoteDriver(Driver):
    """The program's driver. Each channel has a thread there, so a call that blocks holds up no
    other."""

    def __init__(self, channels: Sequence[socket.socket]) -> None:
        self._channels = channels
        self._free = queue.SimpleQueue[socket.socket]()
        for channel in channels:
            self._free.put(channel)

    def invoke(self, name: str, *arguments: Argument) -> int:
        channel = self._free.get()
        try:
            return _invoke(channel, name, arguments)
        finally:
            self._free.put(channel)

    def invoke_on_all(self, name: str, *arguments: Argument) -> None:
        for channel in self._channels:
            _invoke(channel, name, arguments)


def _invoke(channel: socket.socket, name: str, arguments: Sequence[Argument]) -> int:
    words = [a % 2**64 if isinstance(a, int) else len(a) for a in arguments]
    buffers = sum((not isinstance(a, int)) << at for at, a in enumerate(arguments))
    results = sum(isinstance(a, bytearray) << at for at, a in enumerate(arguments))
    request = _REQUEST.pack(name.encode(), *words, *[0] * (12 - len(words)), buffers, results)
    with contextlib.suppress(OSError):
        channel.sendall(b"".join([request, *(a for a in arguments if not isinstance(a, int))]))
    result = int.from_bytes(receive(channel, 8), "little")
    for argument in arguments:
        if isinstance(argument, bytearray):
            argument[:] = receive(channel, len(argument))
    return result


class RemoteDevice(GpuDevice):
    """The program's GPU, as its companion uses it."""

    def __init__(self, driver: RemoteDriver, index: int) -> None:
        self.header = 0  # the segment's address there
        driver.invoke_on_all("cuCtxSetCurrent", driver.get("cuDevicePrimaryCtxRetain", index))
        driver.invoke_on_all("cuThreadExchangeStreamCaptureMode", RELAXED_CAPTURE)
        super().__init__(driver, index)

    def current(self) -> AbstractContextManager[object]:
        return contextlib.nullcontext()

    def _pin(self, segment: _native.Segment, memfd: int) -> int:
        path = f"/proc/{os.getpid()}/fd/{memfd}".encode()
        there = self.driver.status("open", path, os.O_RDWR | os.O_CLOEXEC)
        access = (mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED)
        address = self.driver.invoke("mmap", 0, segment.size, *access, there, 0)
        self.driver.invoke("close", there)
        if address >= 2**63:
            raise HostcallError("the program cannot map its segment")
        self.header = address
        return self._register(address, segment.size)

    def _unpin(self, segment: _native.Segment) -> None:
        self.driver.call("cuMemHostUnregister", self.header)
        self.driver.invoke("munmap", self.header, segment.size)
        self.header = 0

    def _range(self, address: int, properties: bytes, access: bytes, count: int) -> _native.Range:
        """As CudaRange in native/cuda/heap_range.cpp, which cannot run there."""
        status = self.driver.status

        def back(at: int, size: int) -> bool:
            created = bytearray(8)
            if status("cuMemCreate", created, size, properties, 0):
                return False
            handle = int.from_bytes(created, "little")
            failed = status("cuMemMap", at, size, 0, handle, 0)
            status("cuMemRelease", handle)
            if not failed and (failed := status("cuMemSetAccess", at, size, access, count)):
                status("cuMemUnmap", at, size)
            return not failed

        return _native.backed_by(address, back)
