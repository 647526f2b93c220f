"""The daemon's life: take the home, open the store and the sockets, serve, and stop."""

from __future__ import annotations

import asyncio
import contextlib
import fcntl
import os
import resource
import signal
import time

import structlog

import hostcall
from hostcall.errors import HostcallError
from hostcall.wire.home import Home, SocketDirectory
from hostcall_service import journal
from hostcall_service.attachments import Attachments
from hostcall_service.control import ControlServer
from hostcall_service.polling import Polling
from hostcall_service.queries import Queries
from hostcall_service.store import Store

IDLE_SECONDS = 10.0
_TICK_SECONDS = 0.25

log = structlog.get_logger()


class AlreadyServed(HostcallError):
    pass


async def serve(home: Home, on_demand: bool) -> None:
    stop = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))

    async with contextlib.AsyncExitStack() as stack:
        stack.callback(os.close, _take(home))
        store = Store(home.store, shared=home.system)
        journal.configure(home.store, to_stderr=not on_demand)
        store.load()
        directory = stack.enter_context(contextlib.closing(SocketDirectory(home)))
        polling = stack.enter_context(contextlib.closing(Polling()))
        queries = Queries(store, polling, on_demand)
        # In this order, since clients take an attach socket that answers to mean that both do.
        control = ControlServer(directory, queries, shared=home.system)
        stack.callback(control.close)
        attachments = Attachments(directory, store, polling, shared=home.system)
        stack.push_async_callback(attachments.close)
        log.info("serving", home=str(home), pid=os.getpid(), version=hostcall.__version__)

        busy = time.monotonic()
        while not stop.is_set():
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(stop.wait(), _TICK_SECONDS)
            attachments.tend()
            if control.used() or attachments.any():
                busy = time.monotonic()
            elif on_demand and time.monotonic() - busy > IDLE_SECONDS:
                break
        log.info("stopping", reason="signal" if stop.is_set() else "idle")


def _take(home: Home) -> int:
    """Locks the home. A second bind to a socket's path would succeed, and orphan the first."""
    home.store.mkdir(mode=0o700, parents=True, exist_ok=True)
    home.sockets.mkdir(mode=0o755, parents=True, exist_ok=True)
    lock = os.open(home.store / "lock", os.O_RDWR | os.O_CREAT, 0o600)
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise AlreadyServed(f"a daemon already serves {home}: see `hostcall status`") from None
    return lock
