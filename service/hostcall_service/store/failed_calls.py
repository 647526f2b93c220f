"""The errors among a job's failed calls of the driver."""

import contextlib
import functools
import time
from collections.abc import Mapping
from typing import Any

from hostcall.diagnosis import driver_errors
from hostcall.errors import HostcallError
from hostcall.facts.driver_errors import DriverError
from hostcall.wire.layouts import allocation_table, texts
from hostcall_service.store.host_memory import HostMemory
from hostcall_service.store.stored_job import StoredJob


def errors_of(job: StoredJob, who: Mapping[str, Any], has_fault: bool) -> list[DriverError]:
    """`who` has the fields with which a row names its job."""
    contents = job.contents_with_notes()
    with contents.lock:
        events = [*contents.call_events]
    if not events:
        return []
    named = functools.partial(texts.named_frames, native=contents.native_frames)
    return driver_errors.errors(events, _ending(job, has_fault), named, who)


def _ending(job: StoredJob, has_fault: bool) -> driver_errors.Ending:
    meta, has_failed, is_full = job.meta, None, False
    with contextlib.suppress(HostcallError):  # damage to the table hides no other error
        if memory := not job.running and HostMemory.of(job):
            flags, failure = memory.table.head.flags, memory.table.failure
            is_full = bool(failure and not failure.is_recovered)
            if flags & (allocation_table.EXITED_WITH_FAILURE | allocation_table.EXITED_CLEANLY):
                has_failed = bool(flags & allocation_table.EXITED_WITH_FAILURE)
    return driver_errors.Ending(
        time=meta.ended or time.time(),
        is_over=not job.running,
        run_status=meta.run_end.status if meta.run_end else None,
        has_process_failed=has_failed,
        has_other_cause=has_fault or is_full,
    )
