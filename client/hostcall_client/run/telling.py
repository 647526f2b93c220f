"""Telling the user of a run's fatal failure once, whether at the run's end or before."""

from __future__ import annotations

from collections.abc import Collection

from hostcall import diagnosis
from hostcall.diagnosis.finding import Finding
from hostcall.facts.failures import Failure, KernelFailure
from hostcall.facts.run import Run
from hostcall.views import screen
from hostcall.wording.text import remark_indented


def is_told(failure: Failure, explained: Collection[str]) -> bool:
    """`explained` are the jobs whose contexts' end the user has been told of."""
    return isinstance(failure, KernelFailure) and failure.is_fatal and failure.job in explained


def fatal_finding(run: Run, explained: Collection[str]) -> Finding | None:
    """Of the fatal failures that are news."""
    news = [each for each in run.failures if each.is_fatal and not is_told(each, explained)]
    if not news:
        return None
    if not any(is_told(each, explained) for each in run.failures):
        return diagnosis.diagnose(run.with_failures(news))
    finding = diagnosis.explain(run, news[0])
    finding.verdict = f"then in {run.name_of(news[0])}: {finding.verdict}"
    return finding


def tell(finding: Finding) -> None:
    remark_indented(str(screen.worded(finding)))
