"""A job and its failures, as rows. They read files, so they run off the event loop."""

from __future__ import annotations

import collections
from typing import Any

import msgspec

from hostcall import _native as layout
from hostcall.wire import control, reports
from hostcall.wire.notes import Site
from hostcall_service.store.stored_job import StoredJob


def job_info(job: StoredJob) -> reports.JobInfo:
    stored = job.record
    return reports.JobInfo(
        **about(job),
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
            job.doubt("errors_complete")
    job.noted()  # after the frames, which may name new sites
    with contents.lock:
        contents.read_notes()
        groups = contents.failures.groups(contents.site)
    return [
        reports.ErrorGroup(
            **about(job),
            **place(group.site),
            kind=group.kind,
            message=group.message,
            count=min(group.count, 2**63 - 1),
            threads=group.threads,
            messages=group.messages,
            time=None if group.time is None else unix_time(job, group.time),
            launch=group.launch,
        )
        for group in groups
    ]


def activity(job: StoredJob) -> reports.Activity:
    counts = collections.Counter[str]()
    for group in errors(job):
        counts[group.kind] = min(counts[group.kind] + group.count, 2**63 - 1)
    segment, rings = job.segment, (layout.PRINT_RING, layout.HEAP_RING)
    return reports.Activity(
        **about(job),
        errors=dict(counts),
        live_bytes=job.contents.books.live_bytes,
        ring_fill=max(map(segment.fill, rings)) if segment else 0.0,
    )


def moments(job: StoredJob) -> list[reports.Moment]:
    contents = job.noted()
    with contents.lock:
        marks = sorted([*contents.marks.values(), *job.record.marks], key=lambda mark: mark.time)
    return [reports.Moment(**about(job), name=mark.name, time=mark.time) for mark in marks]


def where(job: StoredJob) -> list[reports.Marker]:
    groups = job.where()
    return [reports.Marker(**about(job), **msgspec.structs.asdict(group)) for group in groups]


def device_time(job: StoredJob, since: control.Since) -> int:
    """`since` on the device's clock, or zero if it is no time."""
    if since is None or isinstance(since, str):
        return 0
    return min(max(int(since * 1e9) - job.record.identity.clock_offset, 0), 2**64 - 1)


def unix_time(job: StoredJob, time: int) -> float:
    return (time + job.record.identity.clock_offset) / 1e9


def about(job: StoredJob) -> dict[str, Any]:
    return {"job": job.id, "rank": job.rank, "device": job.record.identity.device}


def place(site: Site) -> dict[str, Any]:
    return {"kernel": site.kernel, "file": site.file, "line": site.line}
