"""The last lines of `hostcall run`: what was watched, what it reported, and where to see more."""

import shlex
from collections.abc import Iterator

from hostcall.diagnosis.coverage import Coverage
from hostcall.wire.jobs import runs
from hostcall.wire.queries import memory_kinds
from hostcall.wording.text import counted, size
from hostcall_client import checks
from hostcall_client.run.outcome import Outcome


def by_test(outcome: Outcome, leaks: bool) -> Iterator[str]:
    """Where the jobs are those of tests: a line for each with findings, and how many passed."""
    findings: dict[str, list[str]] = {}
    for job in outcome.run.jobs:
        if test := job.info.labels.get("test"):
            own = (leak for leak in outcome.leaks if leak.job == job.job)
            leaked = sum(leak.bytes for leak in own if checks.is_leak(leak))
            facts = [counted(len(job.failures), "error")] if job.failures else []
            facts += [f"{size(leaked)} leaked"] if leaked else []
            if job.info.state == "lost" and not job.failures and not job.info.errors_complete:
                facts.append("ended abruptly")
            found = findings.setdefault(test, [])
            found += [f"{', '.join(facts)} (job {job.job})"] if facts else []
    for test, found in sorted(findings.items()):
        if found:
            yield f"test {test}: {'; '.join(found)}"
    if clean := sum(not found for found in findings.values()):
        judged = " or ".join(memory_kinds.judged(outcome.settings.memory))
        sought = f"error or {judged} leak" if leaks else "error"
        some = f"{counted(clean, 'test')} of {len(findings):,} on the GPU"
        yield f"{some} had no {sought} in what was watched"


def last_line(outcome: Outcome) -> str:
    run = outcome.run
    libraries = sorted({event.library for event in outcome.events(runs.OutOfReach)})
    beyond = "".join(f"; {name}'s own kernels are out of reach" for name in libraries)
    if outcome.misses:
        beyond += f"; {counted(len(outcome.misses), 'part')} not instrumented"
    if not (outcome.is_instrumented or outcome.launches or run.holdings or run.failures):
        if outcome.events(runs.Served):
            return f"nothing was instrumented: no kernel prints, asserts or allocates{beyond}"
        return f"nothing was instrumented: no kernel was seen{beyond}"
    figures = [counted(sum(job.lines for job in run.infos), "printf call")]
    if dropped := sum(job.dropped for job in run.infos):
        figures.append(f"{dropped:,} lost")
    figures.append(_errors(outcome))
    name = run.name if run.jobs else outcome.settings.name
    if run.failure:  # a program that attaches has jobs of two names
        name = run.job_of(run.failure).info.name
    command = f"hostcall {_query(outcome)} {shlex.quote(name)}"
    return f"{_watched(outcome)}{beyond}: {', '.join(figures)} ({command})"


def _query(outcome: Outcome) -> str:
    """The command that has most to show."""
    run = outcome.run
    if run.failures:
        return "errors"
    if Coverage(run).growing() or not (outcome.launches or outcome.is_instrumented):
        return "leaks"
    has_printed = any(job.lines for job in run.infos) and not outcome.status
    return "tail" if has_printed or not outcome.launches else "launches"


def _watched(outcome: Outcome) -> str:
    parts = []
    if with_sites := [module for module in outcome.events(runs.Served) if module.sites]:
        kernels = counted(sum(module.kernels for module in with_sites), "kernel")
        sites = counted(sum(module.sites for module in with_sites), "call site")
        frameworks = " and ".join(sorted({module.framework for module in with_sites}))
        parts.append(f"{kernels} with {sites} from {frameworks}")
    if precompiled := outcome.events(runs.Precompiled):
        parts.append(counted(len(precompiled), "precompiled kernel"))
    if not parts and outcome.is_instrumented:
        parts.append("kernels from job.compile")
    text = f"instrumented {' and '.join(parts) or 'no kernel'}"
    if outcome.launches:
        text += f", and recorded {counted(outcome.launches, 'launch')}"
    count = len({job.pid for job in outcome.run.infos})
    return f"{text} in {count} processes" if count > 1 else text


def _errors(outcome: Outcome) -> str:
    """A process that ends under a kernel may have had a fault that was never reported."""
    jobs = outcome.run.infos
    unsure = [job for job in jobs if not job.errors_complete]
    if outcome.run.failures:
        return counted(len(outcome.run.failures), "error")
    if any(job.state == "lost" for job in unsure):
        return "no error on record, but a process was killed, so a last GPU error may be missing"
    if any(job.state == "running" for job in jobs):
        return "no error so far"
    return "no error on record, but one may be missing" if unsure else "0 errors"
