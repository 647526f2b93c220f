"""Finding a time mark, which may have been set in a sibling of the job."""

import contextlib

from hostcall.errors import HostcallError
from hostcall.wire.jobs.notes import Mark
from hostcall_service.store.siblings import Siblings
from hostcall_service.store.stored_job import StoredJob

_END = 2**63


def find(job: StoredJob, siblings: Siblings, name: str) -> Mark:
    """Where the latest mark of that name falls in the job."""
    if marks := _named(job, name):
        return max(marks, key=lambda mark: (mark.print_position, mark.heap_position, mark.time))
    running = [other for other in siblings.running if _named(other, name)]
    if holders := [*running, *filter(None, [_newest_holder(siblings, name)])]:
        later = any(other.meta.started > job.meta.started for other in holders)
        time = max((mark.time for other in holders for mark in _named(other, name)), default=0.0)
        return Mark(name, _END, _END, time) if later else Mark(name, 0, 0, time)
    raise HostcallError(
        f"job {job.id} has no mark {name!r}: --since takes a mark, a duration such as 5m, "
        "or a time such as 2026-01-31T14:00"
    )


def as_known(job: StoredJob, siblings: Siblings, others: list[StoredJob], name: str) -> str | float:
    """The mark's time, if only those other jobs of its process have it. Otherwise its name."""
    with contextlib.suppress(HostcallError):
        return find(job, siblings, name).name
    return max((mark.time for other in others for mark in _named(other, name)), default=name)


def _newest_holder(siblings: Siblings, name: str) -> StoredJob | None:
    """The newest sibling with such a mark. The answer is kept, so it may miss a running job's
    latest marks."""
    version = siblings.version
    last = siblings.last_mark
    if last and last[:2] == (name, version):
        return last[2]
    holder = next((other for other in reversed(siblings.jobs) if _named(other, name)), None)
    siblings.last_mark = name, version, holder
    return holder


def _named(job: StoredJob, name: str) -> list[Mark]:
    own = job.contents_with_notes().marks.get(name)
    return [mark for mark in (own, *job.meta.marks) if mark and mark.name == name]
