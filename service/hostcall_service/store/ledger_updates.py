"""Bringing a job's books up to date, and making checkpoints of them."""

from __future__ import annotations

import structlog

from hostcall import _native as layout
from hostcall_service.store.job_ledger import Books, Handover
from hostcall_service.store.later_frees import FreeIndex
from hostcall_service.store.siblings import Siblings
from hostcall_service.store.stored_job import StoredJob

_SLICE_BYTES = 128 << 20  # about half a second of work

log = structlog.get_logger()


def update(job: StoredJob, siblings: Siblings) -> Books:
    ended = job.record.state != "running"
    books = _update(job, None)
    if ended and books.ledger.live_blocks() and siblings.jobs[-1:] != [job]:
        with siblings.lock:
            return _update(job, siblings.index())
    return books


def _update(job: StoredJob, index: FreeIndex | None) -> Books:
    ended, books = job.record.state != "running", job.contents.books
    with books.lock:
        end = job.contents.logs[layout.HEAP_RING].end()
        books.update(job.noted().sites, end)
        if ended and index:
            index.apply(job, books)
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


def checkpoint(job: StoredJob, siblings: Siblings) -> None:
    """Writes one, if it is much smaller than the frames that it replaces."""
    books = job.contents.books
    try:
        while advance(job) and job.record.state != "running":
            pass
        with siblings.lock, books.lock:
            job.checkpoint_tried = books.offset
            if books.offset - job.sizes.heap_start < 2 * books.ledger.saved_bytes():
                return
            save(job, books, siblings)
    except OSError as error:
        job.checkpoint_tried = job.sizes.heap_end
        log.error("cannot write a checkpoint", job=job.id, reason=str(error))
    finally:
        job.measure()
        job.checkpoint_wanted = False


def save(job: StoredJob, books: Books, siblings: Siblings) -> None:
    """Writes a checkpoint, after those of the earlier attachments that need the frames which it
    lets go. Hold the locks of the siblings and of the books."""
    index = siblings.index()
    # Their checkpoints let frames go too, and so on back.
    needed, unvisited = {job: books}, [job]
    while unvisited:
        later = unvisited.pop()
        if needed[later].handover().place[0] < needed[later].offset:
            for earlier in index.dependents(later):
                if earlier not in needed and earlier.sizes.heap_end:
                    needed[earlier] = _update(earlier, index)
                    unvisited.append(earlier)

    # Without a handover, only a checkpoint that has read a log itself is safe from its eviction.
    unvouched = {each.id for each in needed if not index.place(each)}
    for each in sorted(needed, key=lambda each: each.record.started):
        own = needed[each]
        with own.lock:
            if own.handover().place[0] < own.offset and (place := index.place(each)):
                dependents = needed.keys() & index.dependents(each)
                saved = {other.id: needed[other].saved_offset(each.id) for other in dependents}
                own.hand_over(Handover(place, saved))
            if each is job or own.lacks_later_frees() or not unvouched.isdisjoint(own.followed()):
                own.save()
        each.measure()


def _judge(job: StoredJob, books: Books) -> None:
    if not books.exact():
        job.doubt("heap_complete")
    if books.ledger.overfull():
        job.doubt("heap_complete", "it has more live blocks than the daemon's job_live_blocks")
