"""Deleting the oldest chunks of one job's logs. Each `evict_` returns the bytes that it freed."""

import msgspec

from hostcall import _native as layout
from hostcall_service.store.stored_job import StoredJob

_LEAST_CHUNK_BYTES = 8 << 10  # ending a smaller one early would free nothing


def evictable_bytes(job: StoredJob) -> int:
    """What eviction could take, now or after a checkpoint."""
    sizes = job.sizes
    heap = sizes.heap and (sizes.heap_covered or job.checkpoint_wanted or _checkpoint_helps(job))
    return sizes.output + (sizes.heap if heap else 0)


def evict_output(job: StoredJob) -> int:
    return _evict(job, layout.PRINT_RING, 1 << 62) if job.sizes.output else 0


def evict_heap(job: StoredJob) -> int:
    """Deletes a chunk that a checkpoint covers, or else asks for a checkpoint."""
    sizes = job.sizes
    freed = _evict(job, layout.HEAP_RING, sizes.checkpoint) if sizes.heap_covered else 0
    if not freed and sizes.heap and _checkpoint_helps(job):
        job.checkpoint_wanted = True
    return freed


def evict_newest(job: StoredJob) -> int:
    """Deletes a chunk that a running job is writing, after beginning a new one."""
    if not (segment := job.segment):
        return 0
    job.refresh_sizes()
    sizes = job.sizes
    if sizes.output > _LEAST_CHUNK_BYTES and segment.start_chunk(layout.PRINT_RING):
        return evict_output(job)
    writing = sizes.heap_end - sizes.heap_last
    if writing > _LEAST_CHUNK_BYTES and not job.checkpoint_wanted:
        segment.start_chunk(layout.HEAP_RING)
        job.refresh_sizes()
    return evict_heap(job)


def _checkpoint_helps(job: StoredJob) -> bool:
    sizes = job.sizes
    evictable = sizes.heap_last if job.running else sizes.heap_end
    return evictable > max(job.checkpoint_tried, sizes.checkpoint)


def _evict(job: StoredJob, ring: int, end: int) -> int:
    with job.lock:
        log = job.contents.logs[ring]
        freed = log.evict(end, not job.running)
        if not job.running and ring == layout.PRINT_RING:
            summary = job.meta.summary
            evicted = min(log.evicted(), summary.lines)
            job.meta_file.change(summary=msgspec.structs.replace(summary, evicted=evicted))
        job.measure()
        return freed
