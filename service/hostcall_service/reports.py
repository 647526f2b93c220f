"""A job and its failures, as rows. They read files, so they run off the event loop."""

from __future__ import annotations

from typing import Any

import msgspec

from hostcall.wire import control, reports
from hostcall.wire.notes import Site
from hostcall_service.stored_job import StoredJob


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
            job.doubts.add("errors_complete")
    job.catch_up_notes()  # after the frames, which may name new sites
    with contents.lock:
        contents.read_notes()
        groups = contents.failures.groups(contents.site)
    return [
        reports.ErrorGroup(
            **about(job),
            **place(group.site),
            kind=group.kind,
            message=group.message,
            count=group.count,
            threads=group.threads,
            messages=group.messages,
            time=None if group.time is None else unix_time(job, group.time),
            launch=group.launch,
        )
        for group in groups
    ]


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
