"""Bringing a job's books up to date. `kin` is from Store.kin: blocks outlive their attachment."""

from __future__ import annotations

from collections.abc import Sequence

import structlog

from hostcall import _native as layout
from hostcall_service.books import Books
from hostcall_service.stored_job import StoredJob

_SLICE_BYTES = 128 << 20  # about half a second of work

log = structlog.get_logger()


def update(job: StoredJob, kin: Sequence[StoredJob]) -> Books:
    ended, books = job.record.state != "running", job.contents.books
    with books.lock:
        end = job.contents.logs[layout.HEAP_RING].end()
        books.update(job.noted().sites, end)
        for later in kin:
            if ended and later.record.started > job.record.started and books.ledger.live_blocks():
                books.follow(later.id, later.contents.logs[layout.HEAP_RING])
        _judge(job, books)
    return books


def advance(job: StoredJob) -> bool:
    """Takes one step, and says whether the books are still behind."""
    books = job.contents.books
    with books.lock:
        end = job.contents.logs[layout.HEAP_RING].end()
        books.update(job.noted().sites, end, _SLICE_BYTES)
        _judge(job, books)
        return books.offset < end


def checkpoint(job: StoredJob, kin: Sequence[StoredJob]) -> None:
    """Writes one, if it is much smaller than the frames that it replaces."""
    books = job.contents.books
    try:
        while advance(job) and job.record.state != "running":
            pass
        with books.lock:
            job.checkpoint_tried = books.offset
            if books.offset - job.sizes.heap_start < 2 * books.ledger.saved_bytes():
                return
            for earlier in kin:  # whose books need those frames too
                if earlier.record.started < job.record.started and earlier.sizes.heap_end:
                    _save_follower(earlier, kin)
            books.save()
    except OSError as error:
        job.checkpoint_tried = job.sizes.heap_end
        log.error("cannot write a checkpoint", job=job.id, reason=str(error))
    finally:
        job.measure()
        job.checkpoint_wanted = False


def _save_follower(earlier: StoredJob, kin: Sequence[StoredJob]) -> None:
    books = update(earlier, kin)
    with books.lock:
        if any(books.follows(other.id) for other in kin):
            books.save()
    earlier.measure()


def _judge(job: StoredJob, books: Books) -> None:
    if not books.exact():
        job.doubt("heap_complete")
    if books.ledger.overfull():
        job.doubt("heap_complete", "it has more live blocks than the daemon's job_live_blocks")
