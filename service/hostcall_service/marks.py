"""Finding a mark, which may have been set under another attachment of the same device."""

from __future__ import annotations

from collections.abc import Sequence

from hostcall.errors import HostcallError
from hostcall.wire.notes import Mark
from hostcall_service.stored_job import StoredJob

_END = 2**63


def find(job: StoredJob, kin: Sequence[StoredJob], name: str) -> Mark:
    """Where the latest mark of that name falls in the job. `kin` is from Store.kin."""
    for other in sorted(kin, key=lambda other: (other is not job, -other.record.started)):
        own = other.noted().marks.get(name)
        marks = [mark for mark in (own, *other.record.marks) if mark and mark.name == name]
        if marks and other is job:
            return max(marks, key=lambda mark: (mark.print_position, mark.heap_position))
        if marks:
            position = _END if other.record.started > job.record.started else 0
            return Mark(name, position, position)
    raise HostcallError(
        f"job {job.id} has no mark {name!r}: --since takes a mark, a duration such as 5m, "
        "or a time such as 2026-01-31T14:00"
    )
