"""Telling the user of a run's fatal failure once, whether at the run's end or before."""

from __future__ import annotations

from collections.abc import Collection

from hostcall import diagnosis
from hostcall.diagnosis.finding import Finding
from hostcall.facts.failures import Failure, KernelFailure
from hostcall.facts.run import Run
from hostcall.views import screen
from hostcall.wording.text import remark_indented


def untold(run: Run, explained: Collection[str]) -> Run:
    """The run less the faults of the jobs that have been `explained`."""

    def is_told(failure: Failure) -> bool:
        return isinstance(failure, KernelFailure) and failure.is_fatal and failure.job in explained

    return run.with_failures([each for each in run.failures if not is_told(each)])


def fatal_finding(run: Run) -> Finding | None:
    """Of its first fatal failure. A lesser one before that may be the cause, and is evidence."""
    fatal = next((each for each in run.failures if each.is_fatal), None)
    return diagnosis.diagnose(run, fatal) if fatal else None


def tell(finding: Finding) -> None:
    remark_indented(str(screen.worded(finding)))
