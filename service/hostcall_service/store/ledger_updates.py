"""Bringing a job's ledger up to date, and making checkpoints of it."""

import structlog

from hostcall import _native as layout
from hostcall_service.store.job_ledger import Handover, JobLedger
from hostcall_service.store.later_frees import FreeIndex
from hostcall_service.store.siblings import Siblings
from hostcall_service.store.stored_job import StoredJob

_SLICE_BYTES = 128 << 20  # about half a second of work

log = structlog.get_logger()


def update(job: StoredJob, siblings: Siblings) -> JobLedger:
    """Returns the ledger with all that is stored, less the blocks that later siblings freed."""
    ended = not job.running
    ledger = _update(job, None)
    if ended and ledger.native.live_blocks() and siblings.jobs[-1:] != [job]:
        with siblings.lock:
            return _update(job, siblings.index())
    return ledger


def _update(job: StoredJob, index: FreeIndex | None, most_bytes: int | None = None) -> JobLedger:
    ended = not job.running
    ledger = job.contents.ledger
    with ledger.lock:
        end = job.contents.logs[layout.HEAP_RING].end()
        ledger.update(job.contents_with_notes().sites, end, most_bytes or end)
        if ended and index:
            index.apply(job, ledger)
        if not ledger.exact():
            job.set_incomplete("heap_complete")
        if ledger.native.overfull():
            reason = "it has more live blocks than the daemon's job_live_blocks"
            job.set_incomplete("heap_complete", reason)
    return ledger


def advance(job: StoredJob) -> bool:
    """Reads a slice of the heap log, and returns whether the ledger is still behind."""
    end = job.contents.logs[layout.HEAP_RING].end()
    return _update(job, None, _SLICE_BYTES).offset < end


def checkpoint(job: StoredJob, siblings: Siblings) -> None:
    """Writes a checkpoint, if it is much smaller than the frames that it replaces."""
    ledger = job.contents.ledger
    try:
        while advance(job) and not job.running:
            pass
        with siblings.lock, ledger.lock:
            job.checkpoint_tried = ledger.offset
            if ledger.offset - job.sizes.heap_start < 2 * ledger.native.saved_bytes():
                return
            save(job, ledger, siblings)
    except OSError as error:
        job.checkpoint_tried = job.sizes.heap_end
        log.error("cannot write a checkpoint", job=job.id, reason=str(error))
    finally:
        job.refresh_sizes()
        job.checkpoint_wanted = False


def save(job: StoredJob, ledger: JobLedger, siblings: Siblings) -> None:
    """Writes a checkpoint, after those of the earlier siblings that need the frames which it lets
    go. Hold the locks of the siblings and of the ledger."""
    index = siblings.index()
    # Their checkpoints let frames go too, and so on back.
    needed = {job: ledger}
    unvisited = [job]
    while unvisited:
        later = unvisited.pop()
        if needed[later].handover().place[0] < needed[later].offset:
            for earlier in index.dependents(later):
                if earlier not in needed and earlier.sizes.heap_end:
                    needed[earlier] = _update(earlier, index)
                    unvisited.append(earlier)

    # Without a handover, only a checkpoint that has read a log itself is safe from its eviction.
    without_handover = {each.id for each in needed if not index.place(each)}
    for each in sorted(needed, key=lambda each: each.meta.started):
        own = needed[each]
        with own.lock:
            if own.handover().place[0] < own.offset and (place := index.place(each)):
                dependents = needed.keys() & index.dependents(each)
                saved = {other.id: needed[other].saved_offset(each.id) for other in dependents}
                own.hand_over(Handover(place, saved))
            if (
                each is job
                or own.lacks_later_frees()
                or not without_handover.isdisjoint(own.followed())
            ):
                own.save()
        each.refresh_sizes()
