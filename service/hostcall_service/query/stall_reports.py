"""A job's stalls, each with its streams as they were then."""

from collections.abc import Sequence

import msgspec
import zstandard

from hostcall.errors import HostcallError
from hostcall.facts.progress import Stream
from hostcall.facts.stalls import STUCK_SECONDS, Stalls
from hostcall.wire.jobs import stall_file
from hostcall.wire.layouts import launch_log
from hostcall_service.query import launch_reports
from hostcall_service.store import shared_files
from hostcall_service.store.launches import Launches
from hostcall_service.store.stored_job import StoredJob


def of_job(job: StoredJob, streams: Sequence[Stream], time: float) -> Stalls | None:
    """`streams` are the job's at that `time`, and get the host's stack. None if its stalls were
    not watched."""
    stored = shared_files.STALLS.read(job)
    if stored is None or (job.running and not stored):
        return None
    try:
        content = stall_file.decode(stored)
        log = shared_files.unpacked(content.log, launch_log.BYTES)
    except (msgspec.DecodeError, UnicodeError, RecursionError, zstandard.ZstdError) as error:
        raise HostcallError(f"the job's {shared_files.STALLS.name} is damaged: {error}") from None
    then = Launches(log, job.contents_with_notes().native_frames) if log else None
    still_since = time - max((stream.age for stream in streams), default=time)
    for stall in content.stalls.kept:
        stall.streams = []
        if then and stall.until and stall.has_moved and stall.began == content.began:
            stall.streams = launch_reports.streams(job, then)
            for stream in stall.streams:
                stream.age += stall.until - then.log.saved_at / 1e9
        elif not stall.until and still_since > stall.began + STUCK_SECONDS / 2:
            stall.until, stall.has_moved = stall.seen, True  # its companion has yet to say so
        elif not stall.until and not job.running:  # it has died with the program
            stall.until = time
    for last in content.stalls.kept[-1:]:
        for stream in streams if last.threads and not last.has_moved else ():
            stream.host_stack = last.threads[0].stack
    return content.stalls
