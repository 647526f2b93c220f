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
from hostcall.system import limits
from hostcall.wire.homes import home as homes
from hostcall.wire.homes import launcher
from hostcall.wire.homes.home import Home
from hostcall_service import _native
from hostcall_service.ingest.attach_server import AttachServer
from hostcall_service.ingest.live_jobs import LiveJobs
from hostcall_service.ingest.polling import Polling
from hostcall_service.ingest.recovery import Recovery
from hostcall_service.query.control_server import ControlServer
from hostcall_service.query.handlers import Handlers
from hostcall_service.query.zmtp import UnixLink
from hostcall_service.retention.ledger_tasks import LedgerTasks
from hostcall_service.retention.quotas import Retention
from hostcall_service.retention.syncing import Syncer
from hostcall_service.store.catalog import Store
from hostcall_service.system import daemon_log, listeners
from hostcall_service.system.acceptor import USER_CONNECTIONS, Acceptor
from hostcall_service.system.config import Config
from hostcall_service.system.home_watch import HomeWatch
from hostcall_service.system.periodic import Backoff, repeat, until_tick
from hostcall_service.system.systemd import ServiceManager
from hostcall_service.system.workers import Workers
from hostcall_service.telemetry.forwarding import Forwarding

IDLE_SECONDS = 10.0
_TICK_SECONDS = 0.5

log = structlog.get_logger()


class AlreadyRunning(HostcallError):
    """Another daemon has the home."""


async def serve(home: Home, config: Config, on_demand: bool) -> None:
    """Builds the daemon's parts from the store upwards, runs them, and stops them in reverse."""
    stop = asyncio.Event()
    manager = ServiceManager()
    workers = Workers()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())  # its starter may have had some blocked
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    if on_demand:
        limits.lift()
    os.umask(0o077)
    _native.limit_call_text(config.call_text_bytes)

    async with contextlib.AsyncExitStack() as stack:
        stack.callback(os.close, await _lock_home(home, manager, stop, on_demand))
        store = Store(home, config)
        stack.enter_context(daemon_log.recording(home.store, config, to_stderr=not on_demand))
        store.load()
        syncer = Syncer(store)
        ledgers = LedgerTasks(store, workers)
        has_reader = not on_demand or bool(config.journal_socket)
        forwarding = Forwarding(store, config, workers, has_reader)
        stack.push_async_callback(syncer.sync)
        stack.push_async_callback(forwarding.finish)
        polling = stack.enter_context(contextlib.closing(Polling()))
        retention = Retention(store, config, syncer, ledgers)
        stack.callback(retention.close)
        live_jobs = LiveJobs(store, config, polling, retention, manager, workers)
        stack.push_async_callback(live_jobs.close)
        stack.callback(asyncio.create_task(repeat(retention.run_round, retention.wait)).cancel)
        recovery = Recovery(home, store, live_jobs, polling, workers)
        await recovery.start(manager)

        handlers = Handlers(store, config, retention, workers, polling.until, on_demand)
        home_watch = HomeWatch(home, store.jobs_directory)
        stack.callback(home_watch.close)
        control = ControlServer(handlers, config, home_watch)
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
            (homes.ATTACH_SOCKET, socket.SOCK_SEQPACKET, AttachServer(live_jobs, home_watch).serve),
        ):
            listener = stack.enter_context(listeners.listening(home, manager, name, kind))
            stack.callback(Acceptor(listener, handler, USER_CONNECTIONS).close)
        stack.push_async_callback(live_jobs.finish_endings)

        def backoff(seconds: float) -> Callable[[], Awaitable[None]]:
            return Backoff(seconds, lambda: (retention.spent(), store.changes)).pause

        loops = [
            repeat(ledgers.start_where_behind, backoff(_TICK_SECONDS)),
            repeat(syncer.sync, lambda: asyncio.sleep(config.sync_seconds)),
            repeat(recovery.check, lambda: asyncio.sleep(until_tick(2.0))),
            repeat(forwarding.forward, backoff(1.0)),
        ]
        if manager.watchdog_seconds:
            loops.append(_notify_watchdog(manager, polling.poller, manager.watchdog_seconds / 4))
        for loop in loops:
            stack.callback(asyncio.create_task(loop).cancel)
        log.info("serving", home=str(home), pid=os.getpid(), version=hostcall.__version__)
        manager.notify("READY=1")

        def busy() -> bool:
            """Whether to go on. Raises if the home is gone, once no job's kernels can stall."""
            if not (running := store.running()):
                home_watch.check()
            return control.used() or bool(running) or not on_demand

        await _until_idle(stop, busy)
        manager.notify("STOPPING=1")
        log.info("stopping", reason="signal" if stop.is_set() else "idle")


async def _until_idle(stop: asyncio.Event, busy: Callable[[], bool]) -> None:
    last = time.monotonic()
    while not stop.is_set() and time.monotonic() - last <= IDLE_SECONDS:
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(stop.wait(), until_tick(_TICK_SECONDS))
        if busy():
            last = time.monotonic()


async def _notify_watchdog(manager: ServiceManager, poller: _native.Poller, seconds: float) -> None:
    """Tells systemd that all is well, unless the event loop or a polling thread is stuck. A full
    disk does not count, since a restart would not mend it."""
    while True:
        if poller.working():
            manager.notify("WATCHDOG=1")
        else:
            log.error("a polling thread is stuck")
        await asyncio.sleep(seconds)


async def _lock_home(
    home: Home, manager: ServiceManager, stop: asyncio.Event, on_demand: bool
) -> int:
    """Returns the descriptor that holds the lock. Without it a second daemon could bind the
    sockets' paths, and orphan the first."""
    for directory, shared_mode in ((home.sockets, 0o755), (home.store, 0o711)):
        directory.mkdir(parents=True, exist_ok=True)
        if home.system and directory.stat().st_uid == os.getuid():
            directory.chmod(shared_mode)
    lock = os.open(home.store / "lock", os.O_RDWR | os.O_CREAT, 0o600)
    takes_over = on_demand and launcher.ask_cramped_daemon_to_leave(home)
    deadline = time.monotonic() + IDLE_SECONDS * takes_over
    while True:
        with contextlib.suppress(BlockingIOError):
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            break
        # The manager's sockets have replaced those of an on-demand daemon, which will go idle.
        if not (manager.inherited or time.monotonic() < deadline) or stop.is_set():
            raise AlreadyRunning(f"a daemon already serves {home}: see `hostcall status`")
        await asyncio.sleep(0.02)
    if home.system and home != homes.SYSTEM:
        (home.store / homes.SHARED_SIGN).touch()
    return lock
