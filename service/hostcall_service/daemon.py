"""The daemon's life: take the home, open the store and the sockets, serve, and stop."""

from __future__ import annotations

import asyncio
import contextlib
import fcntl
import functools
import os
import resource
import signal
import socket
import time
from collections.abc import Awaitable, Callable

import structlog

import hostcall
from hostcall.errors import HostcallError
from hostcall.wire import home as homes
from hostcall.wire.home import Home
from hostcall_service import _native
from hostcall_service.ingest.attach_server import AttachServer
from hostcall_service.ingest.live_jobs import Attachments
from hostcall_service.ingest.polling import Polling
from hostcall_service.ingest.recovery import Recovery
from hostcall_service.query.control_server import ControlServer
from hostcall_service.query.followers import Followers
from hostcall_service.query.handlers import Queries
from hostcall_service.query.zmtp import UnixLink
from hostcall_service.retention.quotas import Retention
from hostcall_service.retention.syncing import Upkeep
from hostcall_service.store.catalog import Store
from hostcall_service.system import daemon_log, listeners
from hostcall_service.system.acceptor import USER_CONNECTIONS, Acceptor
from hostcall_service.system.config import Config
from hostcall_service.system.home_watch import Presence
from hostcall_service.system.periodic import Pace, repeat
from hostcall_service.system.systemd import Manager
from hostcall_service.system.workers import Workers
from hostcall_service.telemetry.forwarding import Forwarding

IDLE_SECONDS = 10.0
_TICK_SECONDS = 0.5

log = structlog.get_logger()


class AlreadyServed(HostcallError):
    pass


async def serve(home: Home, config: Config, on_demand: bool) -> None:
    stop, manager, workers = asyncio.Event(), Manager(), Workers()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())  # its starter may have had some blocked
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    os.umask(0o077)
    _native.limit_call_text(config.call_text_bytes)

    async with contextlib.AsyncExitStack() as stack:
        stack.callback(os.close, await _take(home, manager, stop))
        store = Store(home, config)
        stack.enter_context(daemon_log.recording(home.store, config, to_stderr=not on_demand))
        store.load()
        upkeep = Upkeep(store, workers)
        forwarding = Forwarding(
            store, config, workers, not on_demand or bool(config.journal_socket)
        )
        stack.push_async_callback(upkeep.sync)
        stack.push_async_callback(forwarding.finish)
        polling = stack.enter_context(contextlib.closing(Polling()))
        retention = stack.enter_context(contextlib.closing(Retention(store, config, upkeep)))
        attachments = Attachments(store, config, polling, retention, manager, workers)
        stack.push_async_callback(attachments.close)
        stack.callback(asyncio.create_task(repeat(retention.balance, retention.wait)).cancel)
        recovery = Recovery(home, store, attachments, polling, workers)
        await recovery.start(manager)

        queries = Queries(store, config, retention, workers, on_demand)
        presence = stack.enter_context(contextlib.closing(Presence(home, store.jobs_directory)))
        control = ControlServer(queries, Followers(store, polling, config), config, presence)
        stack.callback(control.close)
        if config.metrics_address and not on_demand:
            from hostcall_service.telemetry import metrics  # its library takes memory

            stack.enter_context(metrics.serving(config.metrics_address, store, retention))
        if config.tcp_address and not on_demand:
            from hostcall_service.query import tcp

            stack.enter_context(tcp.serving(config, control))
        # In this order, since clients take an attach socket that answers to mean that both do.
        answer_requests = functools.partial(control.serve, UnixLink.open)
        for name, kind, handler in (
            (homes.CONTROL_SOCKET, socket.SOCK_STREAM, answer_requests),
            (homes.ATTACH_SOCKET, socket.SOCK_SEQPACKET, AttachServer(attachments, presence).serve),
        ):
            listener = stack.enter_context(listeners.listening(home, manager, name, kind))
            stack.callback(Acceptor(listener, handler, USER_CONNECTIONS).close)
        stack.push_async_callback(attachments.finish_endings)

        def pace(seconds: float) -> Callable[[], Awaitable[None]]:
            return Pace(seconds, lambda: (retention.spent(), store.changes)).pause

        chores = [
            repeat(upkeep.keep_books, pace(_TICK_SECONDS)),
            repeat(upkeep.sync, lambda: asyncio.sleep(config.sync_seconds)),
            repeat(recovery.tend, lambda: asyncio.sleep(2.0)),
            repeat(forwarding.forward, pace(1.0)),
        ]
        if manager.watchdog_seconds:
            chores.append(_feed(manager, polling, manager.watchdog_seconds / 4))
        for chore in chores:
            stack.callback(asyncio.create_task(chore).cancel)
        log.info("serving", home=str(home), pid=os.getpid(), version=hostcall.__version__)
        manager.tell("READY=1")

        def busy() -> bool:
            """Raises if the home is gone. That waits for the jobs, whose kernels would stall."""
            if not (running := store.running()):
                presence.check()
            return control.used() or bool(running) or not on_demand

        await _until_idle(stop, busy)
        manager.tell("STOPPING=1")
        log.info("stopping", reason="signal" if stop.is_set() else "idle")


async def _until_idle(stop: asyncio.Event, busy: Callable[[], bool]) -> None:
    last = time.monotonic()
    while not stop.is_set() and time.monotonic() - last <= IDLE_SECONDS:
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(stop.wait(), _TICK_SECONDS)
        if busy():
            last = time.monotonic()


async def _feed(manager: Manager, polling: Polling, seconds: float) -> None:
    """A stuck event loop or a stuck polling thread starves the watchdog. A full disk does not,
    since a restart would not mend it."""
    while True:
        if polling.working():
            manager.tell("WATCHDOG=1")
        else:
            log.error("a polling thread is stuck")
        await asyncio.sleep(seconds)


async def _take(home: Home, manager: Manager, stop: asyncio.Event) -> int:
    """Locks the home. A second bind to a socket's path would succeed, and orphan the first."""
    for directory, shared_mode in ((home.sockets, 0o755), (home.store, 0o711)):
        directory.mkdir(parents=True, exist_ok=True)
        if home.system and directory.stat().st_uid == os.getuid():
            directory.chmod(shared_mode)
    lock = os.open(home.store / "lock", os.O_RDWR | os.O_CREAT, 0o600)
    while True:
        with contextlib.suppress(BlockingIOError):
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            break
        # The manager's sockets have replaced those of an on-demand daemon, which will go idle.
        if not manager.inherited or stop.is_set():
            raise AlreadyServed(f"a daemon already serves {home}: see `hostcall status`")
        await asyncio.sleep(0.1)
    if home.system and home != homes.SYSTEM:
        (home.store / homes.SHARED_SIGN).touch()
    return lock
