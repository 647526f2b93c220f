"""What `diagnose` adds to a rule's finding: who failed first, and what became of the others."""

from collections.abc import Callable, Iterator

from hostcall.diagnosis import coverage
from hostcall.diagnosis.finding import Finding
from hostcall.diagnosis.hangs.findings import of_gpu
from hostcall.facts.failures import Failure, KernelFailure
from hostcall.facts.run import JobFacts, Run
from hostcall.wording.kernel_names import short_name
from hostcall.wording.text import abridged, counted, duration

_MOST_OTHERS = 3
_MOST_EVIDENCE = 12  # lines, so that it stays one screen


def add(finding: Finding, run: Run, explain: Callable[[Run, Failure], Finding]) -> None:
    if first := finding.failure:
        _name_who_failed(finding, run, first)
        others = [each for each in run.failures if each is not first]
        for other in others[:_MOST_OTHERS]:
            finding.evidence.append(_other(run, first, other, explain(run, other).verdict))
        if (more := len(others) - _MOST_OTHERS) > 0:
            finding.evidence.append(f"and {counted(more, 'more error')}")
        finding.evidence += _other_ranks(run, first)
        if not any(each.is_fatal for each in run.kernel_failures):
            stuck = (job for job in run.jobs if job.stuck)
            finding.evidence += (_about(run, job, of_gpu(job)) for job in stuck)
    for job in run.jobs:
        if missing := coverage.missing_records(job):
            finding.evidence.append(_about(run, job, "; ".join(missing)))
    if (more := len(finding.evidence) - _MOST_EVIDENCE) > 1:
        finding.evidence[_MOST_EVIDENCE:] = [f"and {counted(more, 'more line')}"]


def _about(run: Run, job: JobFacts, text: str) -> str:
    return f"{run.name_of(job)}: {text}" if len(run.jobs) > 1 else text


def _name_who_failed(finding: Finding, run: Run, first: Failure) -> None:
    """The launches of several jobs of one process may be suspected."""
    candidates = first.launch.candidates if isinstance(first, KernelFailure) else []
    ids = {each.job for each in candidates if each.job}
    suspects = [job for job in run.jobs if job.job in ids] or [run.job_of(first)]
    has_others = len(run.jobs) > len(suspects)
    is_of_jobless = suspects[0].info.backend == "none"  # which stands for any number of processes
    if (has_others or first.rank is not None) and not is_of_jobless:
        # Of all the jobs' failures, since the run may have been narrowed to some.
        is_earliest = has_others and first is Run.of(run.jobs).failure
        who = f"{run.name_of(*suspects)} failed{' first' * is_earliest}: "
        if finding.private.verdict:
            finding.private.verdict = who + finding.private.verdict
        finding.verdict = who + finding.verdict
    if ids:
        finding.job = None


def _other(run: Run, first: Failure, other: Failure, verdict: str) -> str:
    when = "also"
    if other.time and first.time:
        order = "earlier" if other.time < first.time else "later"
        when = f"{duration(abs(other.time - first.time))} {order}"
    who = f" in {run.name_of(other)}" if len(run.jobs) > 1 else ""
    return f"{when}{who}: {abridged(verdict)}"


def _other_ranks(run: Run, first: Failure) -> Iterator[str]:
    failed = {None, *(job.rank for job in run.jobs if job.failures)}
    fates: dict[str, list[JobFacts]] = {}
    for job in run.jobs:
        if first.rank is not None and job.rank not in failed:
            fates.setdefault(_fate(job, first), []).append(job)
    return (f"{run.name_of(*jobs)}: no GPU error, {fate}" for fate, jobs in fates.items())


def _fate(job: JobFacts, first: Failure) -> str:
    if job.info.ended is None:
        waits = f", and waiting in {short_name(job.stuck.kernel)}" if job.stuck else ""
        return f"still running{waits}"
    if first.time is None:
        return "and ended"
    if job.info.ended < first.time:
        return "and ended before that"
    return "and ended after that, which may be a consequence"
