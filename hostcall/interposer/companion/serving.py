"""The companion's life. native/companion/companion.cpp is the other side."""

import contextlib
import importlib
import os
import select
import socket
import sys
import threading
from typing import NoReturn

from hostcall import _native
from hostcall.core.run_settings import requested
from hostcall.interposer.companion import spare
from hostcall.interposer.companion.answering import Companion
from hostcall.interposer.companion.remote_driver import (
    NO_MORE_CALLS,
    Channels,
    RemoteDriver,
    StandardError,
    StandardOutput,
    before_leaving,
    leave,
    receive,
)
from hostcall.system import limits, processes
from hostcall.wire.layouts.headers import fields_of, struct_of

_SOCKETS, _DUMPS = (_native.ENUMS["Descriptor"][name] for name in ("sockets", "dumps"))
_CONTEXT_IS_COMING = bytes([_native.CONSTANTS["context_is_coming"]])
_MESSAGE = struct_of("MessageHead", ("kind", "handle", "id", "details", "text_size"))
_DETAIL_NAMES, _ANSWER_NAMES = fields_of("Details"), fields_of("Answer")
_DETAILS, _ANSWER = struct_of("Details", _DETAIL_NAMES), struct_of("Answer", _ANSWER_NAMES)
_NO_ANSWER = dict.fromkeys(_ANSWER_NAMES, 0)

_at_rest = threading.Event()  # between answers


def main(pid: int) -> NoReturn:
    os.closerange(_DUMPS + requested.exact, os.sysconf("SC_OPEN_MAX"))
    _at_rest.set()
    spare.start(pid, _get_ready_for_jobs, _serve_to_the_end)
    _serve_to_the_end(pid)


def _serve_to_the_end(pid: int) -> NoReturn:
    limits.lift()
    with contextlib.suppress(OSError):  # the program has ended
        _serve(pid)
    leave()


def _serve(pid: int) -> None:
    processes.name_self(f"hc-for-{pid}")
    sockets = socket.socket(fileno=_SOCKETS)
    ended = _native.pidfd(pid)
    for number in range(_SOCKETS, _DUMPS + requested.exact):
        with contextlib.suppress(OSError):
            os.set_inheritable(number, False)
    channels = Channels(sockets)
    driver = RemoteDriver(channels)
    sys.stdout = StandardOutput(driver)
    sys.stderr = StandardError(driver)
    companion = Companion(pid, driver, _DUMPS)
    before_leaving.append(companion.outlive_program)
    before_leaving.append(lambda: sockets.shutdown(socket.SHUT_RDWR))  # the interposer takes over
    threading.Thread(target=_get_ready_for_jobs, daemon=True).start()
    # Children of the program may keep the socket open.
    while ended not in select.select([_SOCKETS, ended], [], [])[0]:
        sign, descriptors, *_ = socket.recv_fds(sockets, 1, 1)
        if sign == _CONTEXT_IS_COMING:
            threading.Thread(target=companion.early_segment.make, daemon=True).start()
            continue
        if not descriptors:
            return
        connection = socket.socket(fileno=descriptors[0])
        connection.set_inheritable(False)
        threading.Thread(
            target=_answer_on, args=(connection, channels, companion), daemon=True
        ).start()


def _get_ready_for_jobs() -> None:
    """In the order of need: a program loads an image, and then makes its context. No step begins
    during an answer, which would have to wait for the GIL after each of its calls."""
    importlib.import_module("hostcall.interposer.self_check")
    _at_rest.wait()
    importlib.import_module("hostcall.compile.cache").key()  # the first reads all of our code
    _at_rest.wait()
    importlib.import_module("hostcall.interposer.companion.context_job")


def _answer_on(connection: socket.socket, channels: Channels, companion: Companion) -> None:
    """For as long as the program lasts. Each connection has a thread, so that one thread of the
    program does not wait for what another has asked."""
    channels.use_in_this_thread(connection)
    try:
        while True:
            kind, handle, id, packed, size = _MESSAGE.unpack(receive(connection, _MESSAGE.size))
            details = dict(zip(_DETAIL_NAMES, _DETAILS.unpack(packed), strict=True))
            _at_rest.clear()
            answer = companion.answer(kind, handle, id, receive(connection, size), details)
            connection.sendall(NO_MORE_CALLS + _ANSWER.pack(*(_NO_ANSWER | answer).values()))
            _at_rest.set()
    finally:
        leave()
