"""The reports on one job. They read files, so they run off the event loop."""

from __future__ import annotations

from typing import Any

import msgspec

from hostcall.wire import control, reports
from hostcall.wire.notes import Site
from hostcall_service.failures import as_index
from hostcall_service.stored_job import StoredJob


def job_info(job: StoredJob) -> reports.JobInfo:
    stored = job.record
    return reports.JobInfo(
        **_about(job),
        id=job.id,
        name=stored.identity.name,
        pid=stored.pid,
        user=stored.user,
        started=stored.started,
        ended=stored.ended,
        backend=stored.identity.backend,
        labels=stored.identity.labels,
        state=stored.state,
        **msgspec.structs.asdict(job.summary()),
    )


def errors(job: StoredJob) -> list[reports.ErrorGroup]:
    contents = job.contents
    with contents.lock:
        if not contents.failures.read_frames():
            job.doubts.add("errors_complete")
    job.catch_up_notes()  # after the frames, which may name new sites
    with contents.lock:
        contents.read_notes()
        groups = contents.failures.groups(contents.site)
    return [
        reports.ErrorGroup(
            **_about(job),
            **_place(group.site),
            kind=group.kind,
            message=group.message,
            count=group.count,
            threads=group.threads,
            time=None if group.time is None else _unix_time(job, group.time),
            launch=group.launch,
        )
        for group in groups
    ]


def allocs(job: StoredJob) -> list[reports.Allocs]:
    books, complete = job.update_books(), job.summary().heap_complete
    with books.lock:
        return [
            reports.Allocs(
                **_about(job),
                kernel=kernel,
                mallocs=account.mallocs,
                frees=account.frees,
                live_blocks=account.mallocs - account.frees,
                live_bytes=account.live_bytes,
                peak_bytes=account.peak_bytes,
                exact=complete,
            )
            for kernel, account in books.accounts()
        ]


def leaks(job: StoredJob, since: control.Since) -> list[reports.Leak]:
    position = job.find_mark(since).heap_position if isinstance(since, str) else 0
    books, complete = job.update_books(), job.summary().heap_complete
    with books.lock:
        found = books.ledger.leaks(position, device_time(job, since))
    contents, rows = job.noted(), dict[Site, reports.Leak]()
    for leak in found:
        site = contents.site(leak.site)  # modules compiled from the same file can share a place
        empty = reports.Leak(**_about(job), **_place(site), blocks=0, bytes=0, exact=complete)
        row = rows.setdefault(site, empty)
        row.blocks += leak.blocks
        row.bytes += leak.bytes
    return list(rows.values())


def block(job: StoredJob, address: int) -> list[reports.Block]:
    books = job.update_books()
    with books.lock:
        found = books.ledger.block_holding(address)
    if found is None:
        return []
    caller = found.caller
    return [
        reports.Block(
            **_about(job),
            **_place(job.noted().site(caller.site)),
            address=found.address,
            bytes=found.size,
            launch=caller.launch,
            block=as_index(caller.block),
            thread=as_index(caller.thread),
            time=_unix_time(job, caller.time),
        )
    ]


def device_time(job: StoredJob, since: control.Since) -> int:
    """`since` on the device's clock, or zero if it is no time."""
    if since is None or isinstance(since, str):
        return 0
    return min(max(int(since * 1e9) - job.record.identity.clock_offset, 0), 2**64 - 1)


def _unix_time(job: StoredJob, time: int) -> float:
    return (time + job.record.identity.clock_offset) / 1e9


def _about(job: StoredJob) -> dict[str, Any]:
    return {"job": job.id, "rank": job.rank, "device": job.record.identity.device}


def _place(site: Site) -> dict[str, Any]:
    return {"kernel": site.kernel, "file": site.file, "line": site.line}
