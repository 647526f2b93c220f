"""What a report's silence means, and the exit status of `--check`."""

from __future__ import annotations

from collections.abc import Sequence

from hostcall.errors import HostcallError
from hostcall.text import remark
from hostcall.wire.reports import JobInfo


def conclude(
    what: str,
    jobs: Sequence[JobInfo],
    found: bool,
    complete: bool,
    check: bool = False,
    allow_empty: bool = False,
) -> int:
    """Says what the rows alone do not. Raises if `check` is set and the answer is not known."""
    doubt = None
    if not complete:
        doubt = "some of the job's records are missing, so this report is not exact"
    elif not allow_empty and not any(job.instrumented for job in jobs):
        doubt = "nothing in the job was instrumented"
        doubt += " (--allow-empty lets that pass)" if check else ""
    if doubt and check and not found:
        raise HostcallError(f"cannot tell whether there are {what}: {doubt}")
    if doubt or not found:
        remark(doubt or f"no {what}")
    return int(check and found)
