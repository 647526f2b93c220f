"""Pages of a job's output."""

from hostcall import _native as layout
from hostcall.wire.jobs.notes import Site
from hostcall.wire.queries import control
from hostcall.wording.kernel_names import is_named
from hostcall_service import _native
from hostcall_service.query import time_marks
from hostcall_service.query.job_reports import device_time
from hostcall_service.store.siblings import Siblings
from hostcall_service.store.stored_job import StoredJob

_SLACK_BYTES = 256 << 10  # of a reply, for the last call's text and for the page's sites
_SHORT_BYTES = 4096
_TICK_SECONDS = 10.0


def has_news(job: StoredJob, sequence: int) -> bool:
    return not job.running or _log(job).totals().sequence > sequence


def shortened(seconds: float, now: float) -> float:
    """A follower's long wait ends at a tick of the clock, so that idle followers ask again
    together. Waking for each alone would cost the daemon more than answering does."""
    return seconds - (now + seconds) % _TICK_SECONDS if seconds >= 2 * _TICK_SECONDS else seconds


def is_short(job: StoredJob, cursor: control.Cursor) -> bool:
    """Whether the next page takes less time to make than to hand to another thread."""
    if not (segment := job.segment) or _log(job).end() - cursor[0] > _SHORT_BYTES:
        return False
    return not segment.fill(layout.NOTE_RING) and not job.contents.has_unread_notes()


def seek(job: StoredJob, siblings: Siblings, request: control.Seek) -> control.Sought:
    end = _log(job).totals().sequence
    output = job.contents_with_notes().output
    first = (0, 0)
    if isinstance(request.since, str):
        first = output.seek_position(time_marks.find(job, siblings, request.since).print_position)
    if request.last is not None and end - request.last > first[1]:
        start = output.seek_sequence(end - request.last)
        return control.Sought(start, False, end, output.unfinished(start) if request.last else [])
    return control.Sought(first, True, end)


def read(
    job: StoredJob, request: control.Read, reply_bytes: int
) -> tuple[control.PageHead, bytes, bytes]:
    # In this order: a job that had ended has no more, and the sites cover the frames before `end`.
    ended = not job.running
    last = _log(job).totals().sequence
    end = _log(job).end()
    contents = job.contents_with_notes()
    sites = None
    if request.kernel is not None:
        sites = [is_named(site.kernel, request.kernel) for site in contents.sites]
    wanted = _native.Filter(sites, request.block, request.thread, device_time(job, request.since))
    lost, text, records, printing, cursor, whole_lines = contents.output.read(
        request.cursor, end, wanted, request.records, reply_bytes - _SLACK_BYTES
    )
    problems = {index: bits for index, bits in printing.items() if bits}
    named = {index: contents.site(index) for index in (printing if request.records else problems)}
    more = cursor != request.cursor and cursor[1] < last
    head = control.PageHead(
        cursor=cursor,
        lost=lost,
        more=more,
        ended=ended and not more,
        clock_offset=job.meta.identity.clock_offset,
        sites={index: Site(site.kernel, site.file, site.line) for index, site in named.items()},
        problems=problems,
        whole_lines=whole_lines,
        stamped=bool(job.meta.identity.under),
    )
    return head, text, records


def _log(job: StoredJob) -> _native.Log:
    return job.contents.logs[layout.PRINT_RING]
