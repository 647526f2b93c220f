"""The reports on one job's heap. They read files, so they run off the event loop."""

from __future__ import annotations

import time

from hostcall.facts.memory import Allocs, Block, HeapHistory, Leak, SizeBin, Trend
from hostcall.facts.rows import ThreadId
from hostcall.wire.jobs.notes import Site
from hostcall.wire.layouts.launch_numbers import LaunchNumbers
from hostcall.wire.queries import control
from hostcall_service import _native
from hostcall_service.query import time_marks
from hostcall_service.query.job_reports import device_time, job_fields, site_fields, unix_time
from hostcall_service.store import launches, ledger_updates
from hostcall_service.store.failures import SAMPLE_THREADS
from hostcall_service.store.siblings import Siblings
from hostcall_service.store.stored_job import StoredJob


def allocs(
    job: StoredJob, siblings: Siblings, interposer_job: StoredJob, by_launch: bool
) -> list[Allocs]:
    ledger = ledger_updates.update(job, siblings)
    summary = job.summary()
    with ledger.lock:
        has_nameless = any(account.mallocs for account in ledger.native.kernels()[:1])
    numbers = (
        launches.numbers(job, interposer_job) if by_launch or has_nameless else LaunchNumbers()
    )

    def kernel_of(account: int, launch: int | None) -> str | None:
        """The first account's is known by its launches, if it has kept them all and they agree."""
        if account or launch is not None:
            return ledger.kernels[account] or numbers.kernel_of(launch or 0)
        own = [each for each in ledger.native.launches() if not each.kernel]
        kernels = {numbers.kernel_of(each.launch) for each in own}
        has_all = sum(each.mallocs for each in own) == ledger.native.kernels()[0].mallocs
        return kernels.pop() if len(kernels) == 1 and has_all else None

    def row(kernel: int, account: _native.Account, launch: int | None, sizes: list[int]) -> Allocs:
        return Allocs(
            **job_fields(job),
            kernel=kernel_of(kernel, launch),
            launch=launch,
            launch_number=None if launch is None else numbers.of(ledger.kernels[kernel], launch),
            mallocs=account.mallocs,
            frees=account.frees,
            live_blocks=account.mallocs - account.frees,
            live_bytes=account.live_bytes,
            peak_bytes=account.peak_bytes,
            sizes=[SizeBin(1 << power, n) for power, n in enumerate(sizes) if n],
            reserved_bytes=summary.reserved_bytes,
            exact=summary.heap_complete,
        )

    with ledger.lock:
        if by_launch:
            return [row(a.kernel, a, a.launch, []) for a in ledger.native.launches()]
        return [
            row(i, a, None, a.sizes) for i, a in enumerate(ledger.native.kernels()) if a.mallocs
        ]


def history(job: StoredJob, siblings: Siblings) -> list[HeapHistory]:
    ledger = ledger_updates.update(job, siblings)
    with ledger.lock:
        series = [ledger.native.history(i) for i in range(len(ledger.native.kernels()))]
    return [
        HeapHistory(
            **job_fields(job),
            kernel=kernel,
            points=[(unix_time(job, time), live, peak) for time, live, peak in points],
        )
        for kernel, points in zip(ledger.kernels, series, strict=False)
        if points
    ]


def leaks(
    job: StoredJob, siblings: Siblings, interposer_job: StoredJob, since: control.Since
) -> list[Leak]:
    position = time_marks.find(job, siblings, since).heap_position if isinstance(since, str) else 0
    ledger = ledger_updates.update(job, siblings)
    exact = job.summary().heap_complete
    with ledger.lock:
        found = ledger.native.leaks(position, device_time(job, since))
    # Modules compiled from the same file share places, and so do `new` and an aligned `new`.
    contents = job.contents_with_notes()
    by_place = dict[Site, list[_native.Leak]]()
    for leak in found:
        by_place.setdefault(contents.site(leak.site), []).append(leak)
    numbers = launches.numbers(job, interposer_job) if found else LaunchNumbers()
    return [_leak(job, site, parts, exact, numbers) for site, parts in by_place.items()]


def _leak(
    job: StoredJob, site: Site, parts: list[_native.Leak], exact: bool, numbers: LaunchNumbers
) -> Leak:
    oldest = unix_time(job, min(part.oldest for part in parts))
    callers = [caller for part in parts for caller in part.callers][:SAMPLE_THREADS]
    ids = [launch for part in parts for launch in part.first_launches][:SAMPLE_THREADS]
    # An id with a time can also be of a replay.
    samples = [*((id, None) for id in ids), *((caller.launch, caller.time) for caller in callers)]
    if len(ids) == 1:
        samples += [(ids[0], at) for part in parts for at in (part.oldest, part.newest)]
    known = {numbers.of(site.kernel, *sample) for sample in samples}
    kernels = {site.kernel or numbers.kernel_of(*sample) for sample in samples}
    is_one = len(kernels) == 1 and sum(part.launches for part in parts) <= len(ids)
    return Leak(
        **job_fields(job),
        **site_fields(site, kernels.pop() if is_one else None),
        blocks=sum(part.blocks for part in parts),
        bytes=sum(part.bytes for part in parts),
        exact=exact,
        smallest=min(part.smallest for part in parts),
        largest=max(part.largest for part in parts),
        oldest=oldest,
        newest=unix_time(job, max(part.newest for part in parts)),
        age=max((job.meta.ended or time.time()) - oldest, 0.0),
        trend=_trend(max(parts, key=lambda part: part.bytes)),
        launch_count=sum(part.launches for part in parts),
        launches=ids,
        launch_numbers=sorted(n for n in known if n is not None)[:SAMPLE_THREADS],
        threads=[ThreadId(c.block, c.thread) for c in callers],
    )


def _trend(leak: _native.Leak) -> Trend:
    if leak.site_launches == 1:
        return "once"
    # A site that warms up, or keeps its last few results, stops rising early.
    rising = leak.last_rise * 2 > leak.site_launches
    return "growing" if rising and leak.accumulates else "steady"


def block(
    job: StoredJob, siblings: Siblings, interposer_job: StoredJob, address: int
) -> list[Block]:
    ledger = ledger_updates.update(job, siblings)
    with ledger.lock:
        found = ledger.native.block_holding(address)
    if found is None:
        return []
    caller = found.caller
    site = job.contents_with_notes().site(caller.site)
    numbers = launches.numbers(job, interposer_job)
    return [
        Block(
            **job_fields(job),
            **site_fields(site, numbers.kernel_of(caller.launch, caller.time)),
            address=found.address,
            bytes=found.size,
            launch=caller.launch,
            launch_number=numbers.of(site.kernel, caller.launch, caller.time),
            block=caller.block,
            thread=caller.thread,
            time=unix_time(job, caller.time),
        )
    ]
