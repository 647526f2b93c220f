"""A job's changes of state: running, and then exited or lost."""

import contextlib
import time

from hostcall.errors import HostcallError
from hostcall.facts.jobs import State
from hostcall.wire.layouts import launch_log
from hostcall_service import _native
from hostcall_service.store import files, shared_files, warp_markers
from hostcall_service.store.stored_job import StoredJob
from hostcall_service.store.summary import summarize


def begin(
    job: StoredJob, memfd: int, limits: _native.JobLimits, quota: _native.WriteQuota
) -> _native.Segment:
    """Maps the job's segment, for draining from where its logs end."""
    with job.lock:
        segment = _native.Segment(memfd, job.meta.identity.shift, limits, job.contents.logs, quota)
        job.segment = segment
        was_lost = not job.running  # it was given up too soon
        job.meta_file.change(state="running", ended=None)
    if was_lost:
        job.meta_file.save()
    return segment


def save_early(job: StoredJob) -> None:
    """For a daemon that stops. The job may be killed before it reaches the next."""
    assert job.segment is not None
    job.segment.catch_up()
    with contextlib.suppress(OSError):  # on a full disk
        for each in shared_files.ALL:
            each.save(job, is_early=True)


def end(job: StoredJob, detached: bool, interposer_job: StoredJob) -> None:
    """Stores what is left in the segment, and then the job's last state. `interposer_job` has its
    launches."""
    assert job.segment is not None
    job.segment.finish()
    with contextlib.suppress(OSError):  # on a full disk
        if markers := warp_markers.packed(job):
            files.replace(job.directory / warp_markers.FILE_NAME, markers)
        for each in shared_files.ALL:
            each.save(job)
    log = _launch_log(interposer_job)
    shared_files.LAUNCHES.forget(job)
    state: State = "exited" if detached or job.segment.closed() else "lost"
    _save_end(job, state, job.segment, log)


def end_unseen(job: StoredJob) -> None:
    """Records as lost a job that ended while no daemon ran, and took its segment with it."""
    _save_end(job, "lost", None, _launch_log(job))


def _launch_log(job: StoredJob) -> launch_log.Log | None:
    with contextlib.suppress(HostcallError, OSError):  # damage is reported where it is read
        if (copied := shared_files.LAUNCHES.read(job)) is not None:
            return launch_log.Log(copied)
    return None


def _save_end(
    job: StoredJob, state: State, segment: _native.Segment | None, log: launch_log.Log | None
) -> None:
    contents = job.contents_with_notes()
    was_idle = bool(segment and (not log.is_unfinished if log else segment.is_idle()))
    with job.lock:
        if job.segment is not segment:  # it has come back after all
            return
        # In the lock, so that it misses no eviction
        summary = summarize(contents, segment, state, was_idle)
        if log and log.saved_at:
            summary.problems.append(
                "its launches and memory are as they were when a daemon stopped"
            )
        sequences = tuple(ring.totals().sequence for ring in contents.logs)
        job.measure()
        job.meta_file.change(
            state=state, ended=time.time(), summary=summary, sequences=sequences, sizes=job.sizes
        )
        job.segment = None
    job.meta_file.save()
