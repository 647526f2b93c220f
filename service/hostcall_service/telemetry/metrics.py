"""The Prometheus endpoint. docs/reference/daemon.md lists the series."""

from __future__ import annotations

import asyncio
import collections
import contextlib
import functools
import socket
from collections.abc import Iterator
from typing import Any

from prometheus_client import CollectorRegistry, MetricsHandler, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

import hostcall
from hostcall.errors import HostcallError
from hostcall.wire.queries.remote import Address
from hostcall.wording.text import printable
from hostcall_service.query import job_reports, memory_reports
from hostcall_service.retention.quotas import Retention
from hostcall_service.store.catalog import Store
from hostcall_service.store.host_memory import HostMemory
from hostcall_service.store.stored_job import StoredJob
from hostcall_service.system import daemon_log, listeners, users
from hostcall_service.system.acceptor import Acceptor

_JOB = ["id", "name", "user", "rank", "device"]  # `job` is Prometheus's own label
_KINDS = {"pool": "pool_unwatched", "spare": "pool_spare"}  # by owner, where they differ
_HOST_CONNECTIONS = 8
_CONNECTIONS = 32
_SCRAPE_SECONDS = 30.0


@contextlib.contextmanager
def serving(address: Address, store: Store, retention: Retention) -> Iterator[None]:
    registry = CollectorRegistry()
    ProcessCollector(registry=registry)
    registry.register(_Collector(store, retention))
    handler = functools.partial(_serve, MetricsHandler.factory(registry))
    with (
        listeners.on_tcp("metrics_address", address) as listener,
        contextlib.closing(Acceptor(listener, handler, _HOST_CONNECTIONS, _CONNECTIONS)),
    ):
        yield


async def _serve(respond: Any, connection: socket.socket, refusal: str | None) -> None:
    """Answers one HTTP request, with `respond` on a thread."""
    if refusal:
        loop = asyncio.get_running_loop()
        await loop.sock_recv(connection, 8192)  # closing with input unread would lose the answer
        answer = f"HTTP/1.0 503 Service Unavailable\r\n\r\n{refusal}\n"
        return await loop.sock_sendall(connection, answer.encode())

    def respond_and_close(own: socket.socket) -> None:
        with own:
            own.setblocking(True)
            respond(own, own.getpeername(), None)

    try:
        async with asyncio.timeout(_SCRAPE_SECONDS):
            await asyncio.to_thread(respond_and_close, connection.dup())
    finally:
        connection.shutdown(socket.SHUT_RDWR)  # which wakes the thread, if it still waits


class _Collector(Collector):
    """Makes the series for one scrape. `collect` runs on a worker's thread."""

    def __init__(self, store: Store, retention: Retention) -> None:
        self._store = store
        self._retention = retention
        self._loop = asyncio.get_running_loop()

    def collect(self) -> Iterator[Metric]:
        async def snapshot() -> tuple[list[StoredJob], list[StoredJob]]:
            return self._store.jobs(), self._store.active()

        jobs, active = asyncio.run_coroutine_threadsafe(snapshot(), self._loop).result(10.0)
        yield from self._of_daemon(jobs)
        yield from _of_jobs(active)

    def _of_daemon(self, jobs: list[StoredJob]) -> Iterator[Metric]:
        outcome = self._retention.outcome
        info = GaugeMetricFamily("hostcall_build_info", "The daemon's version.", labels=["version"])
        info.add_metric([hostcall.__version__], 1)
        states = GaugeMetricFamily("hostcall_jobs", "Jobs in the store.", labels=["state"])
        counts = collections.Counter(job.meta.state for job in jobs)
        for state in ("running", "exited", "lost"):
            states.add_metric([state], counts[state])
        used = GaugeMetricFamily(
            "hostcall_store_bytes", "Bytes that a user's jobs take in the store.", labels=["user"]
        )
        for uid, size in outcome.used.items():
            used.add_metric([printable(users.name_of(uid))], size)
        yield from (info, states, used)
        yield GaugeMetricFamily(
            "hostcall_store_limit_bytes", "Bytes of the store that output may fill.", outcome.limit
        )
        yield GaugeMetricFamily(
            "hostcall_store_full",
            "1 if the store is full and nothing can be evicted.",
            outcome.stuck,
        )
        evicted = self._retention.evicted_bytes
        yield CounterMetricFamily("hostcall_evicted_bytes", "Bytes deleted to make room.", evicted)
        lost = daemon_log.lost_entries()
        yield CounterMetricFamily(
            "hostcall_log_entries_lost",
            "Entries that the journal or standard error did not take.",
            lost,
        )


def _of_jobs(jobs: list[StoredJob]) -> Iterator[Metric]:
    lines = CounterMetricFamily("hostcall_job_lines", "printf calls stored.", labels=_JOB)
    dropped = CounterMetricFamily("hostcall_job_dropped", "printf calls lost.", labels=_JOB)
    errors = CounterMetricFamily("hostcall_job_errors", "Failing threads.", labels=[*_JOB, "kind"])
    heap = GaugeMetricFamily(
        "hostcall_job_heap_live_bytes", "Heap bytes not yet freed.", labels=_JOB
    )
    memory = GaugeMetricFamily(
        "hostcall_job_memory_live_bytes", "Bytes not yet freed, by kind.", labels=[*_JOB, "kind"]
    )
    fill = GaugeMetricFamily(
        "hostcall_job_ring_fill_ratio", "How full its fuller ring is.", labels=_JOB
    )
    for job in jobs:
        with contextlib.suppress(FileNotFoundError):  # it has been removed since
            info = job_reports.job_info(job)
            activity = job_reports.activity(job)
            rank = "" if info.rank is None else str(info.rank)
            labels = [info.id, printable(info.name), printable(info.user), rank, str(info.device)]
            lines.add_metric(labels, info.lines)
            dropped.add_metric(labels, info.dropped)
            for kind, count in activity.errors.items():
                errors.add_metric([*labels, printable(kind)], count)
            if info.state == "running":
                heap.add_metric(labels, activity.live_bytes)
                fill.add_metric(labels, activity.ring_fill)
                for kind, count in {"heap": activity.live_bytes, **_held(job)}.items():
                    memory.add_metric([*labels, kind], count)
    yield from (lines, dropped, errors, heap, memory, fill)


def _held(job: StoredJob) -> collections.Counter[str]:
    counts = collections.Counter[str]()
    with contextlib.suppress(HostcallError):
        memory = HostMemory.of(job)
        for row in memory_reports.holdings(job, memory) if memory else ():
            kind = row.memory if row.owner == "user" else _KINDS.get(row.owner, row.owner)
            counts[kind] += row.bytes
    return counts
