"""The job of a program that `hostcall nvcc` built: `python -m hostcall.nvcc.companion PID DEVICE`.

The program's stub starts it, with its own socket as descriptor 3 and the channels after that.
"""

from __future__ import annotations

import contextlib
import io
import os
import select
import socket
import struct
import sys

from hostcall import _native
from hostcall.core.attempt import attempt
from hostcall.core.job import JobCore
from hostcall.core.run_settings import requested
from hostcall.devices.gpu import Unit
from hostcall.errors import HostcallError
from hostcall.nvcc.remote_device import RemoteDevice, RemoteDriver, receive
from hostcall.options import Options

_LOAD, _FOLLOW, _CLOSE, _RESET = range(4)
_THREE_WORDS = struct.Struct("<3Q")  # a Message, and an Answer
_CHANNELS = range(4, 8)
_NAME = "nvcc"


class _Output(io.TextIOBase):
    """The program's standard output, through its own buffer."""

    def __init__(self, driver: RemoteDriver) -> None:
        self._driver = driver

    def write(self, text: str) -> int:
        data = text.encode()
        if not self._driver.invoke("echo", data, len(data)):
            raise OSError("the program's standard output is closed")
        return len(text)


def serve(pid: int, index: int) -> None:
    stub = socket.socket(fileno=3)
    ended = _native.pidfd(pid)
    driver = RemoteDriver([socket.socket(fileno=number) for number in _CHANNELS])
    sys.stdout = _Output(driver)
    options = Options(**requested.options or {})
    job = None
    with attempt(_NAME, "a program"):
        device = RemoteDevice(driver, index)
        job = JobCore.for_program(device, options, pid)

    # Children of the program may keep the socket open.
    while job and ended not in select.select([stub.fileno(), ended], [], [])[0]:
        kind, layout, anchor = _THREE_WORDS.unpack(receive(stub, _THREE_WORDS.size))
        with attempt(_NAME, "a file"):
            if kind == _LOAD:
                job.adopt(_NAME, _unit(device, layout, anchor))
            elif kind == _FOLLOW:
                job.catch_up()
            else:
                job.close_with_remarks()
                if kind == _RESET:
                    device.release()
        watched = 0 if job.failure else device.header
        activity = 2**64 - 1 if job.collector.activity is None else job.collector.activity
        stub.sendall(_THREE_WORDS.pack(watched, options.shift, activity))
        if kind in (_CLOSE, _RESET):
            return


def _unit(device: RemoteDevice, layout: int, anchor: int) -> Unit:
    if not anchor:
        raise HostcallError("`hostcall nvcc` said why as it built it")
    if layout != _native.LAYOUT_VERSION:
        raise HostcallError("another version of hostcall built it: build it again")
    return Unit(device, anchor)


if __name__ == "__main__":
    if os.fork():
        os._exit(0)
    os.setsid()  # so that Ctrl-C is the program's alone
    os.closerange(_CHANNELS.stop, os.sysconf("SC_OPEN_MAX"))
    with contextlib.suppress(BrokenPipeError, ProcessLookupError):  # the program has ended
        serve(*map(int, sys.argv[1:]))
    os._exit(0)
