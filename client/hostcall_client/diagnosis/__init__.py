"""`hostcall why`: what went wrong first in a run, where, and what to try next."""

from __future__ import annotations

import shlex
from collections.abc import Sequence

from hostcall.facts import reports
from hostcall.wire.queries import control
from hostcall.wording.text import counted
from hostcall_client.daemons import Daemons
from hostcall_client.diagnosis import failures, hangs, memory
from hostcall_client.diagnosis.answer import Diagnosis, Run, caveats_of
from hostcall_client.diagnosis.standing import Standing
from hostcall_client.memory import Coverage, host_errors

_MOST_EVIDENCE = 12  # lines, so that it stays one screen


def of_run(daemons: Daemons, jobs: Sequence[reports.JobInfo]) -> Diagnosis:
    jobs = sorted(jobs, key=lambda job: job.started)  # so that every caller shows the same screen
    errors = host_errors(daemons, jobs)
    for job in jobs:
        errors += daemons.rows(job.host, control.GetErrors(job=job.id), reports.ErrorGroup)
    errors = reports.earliest_first(errors)
    # Asked again, since it is by reading the logs that the daemon finds damage.
    run = Run([daemons.anew(job) for job in jobs], daemons.sources())
    standings = [Standing.of(daemons, job) for job in run.jobs]
    found = failures.diagnose(run, errors, standings) or hangs.diagnose(run, standings)
    found = found or _with_no_finding(run, standings, Coverage.of(daemons, run.jobs))
    found.evidence += (
        f"{run.subject(job)}: {'; '.join(caveats)}"
        for job in run.jobs
        if (caveats := caveats_of(job))
    )
    if (more := len(found.evidence) - _MOST_EVIDENCE) > 1:
        found.evidence[_MOST_EVIDENCE:] = [f"and {counted(more, 'more line')}"]
    return found


def _with_no_finding(run: Run, standings: Sequence[Standing], coverage: Coverage) -> Diagnosis:
    name = shlex.quote(run.name)
    if lost := [each for each in standings if each.job.state == "lost"]:
        first = min(lost, key=lambda each: each.job.ended or 0)
        verdict = f"{run.subject(first.job)} ended abruptly, and no error of its GPU is on record"
        found = run.answer("lost", verdict, first.job)
        found.evidence = [first.text()] if first.streams else []
        found.evidence += coverage.others(["heap"]) if coverage.growing() else []
        found.next = (
            "look at the host: its own messages, a signal, or the kernel's out-of-memory killer"
        )
        return found
    if growth := memory.of_growth(run, coverage):
        return growth
    if gaps := [job for job in run.jobs if caveats_of(job)]:
        verdict = "no error is on record, but records are missing"
        found = run.answer("incomplete", verdict, gaps[0])
        found.next = "run it with a larger --ring-bytes, and see `hostcall status` for the store"
        return found
    if (
        not any(each.job.instrumented or each.streams for each in standings)
        and not coverage.holdings
    ):
        found = run.answer("unwatched", "nothing is known: no kernel of it was seen", None)
        found.next = "start the program with `hostcall run`, without --no-driver"
        return found
    is_running = any(job.state == "running" for job in run.jobs)
    verdict = "no kernel has failed or hung so far" if is_running else "no kernel failed or hung"
    found = run.answer("none", verdict, None)
    if not any(each.streams for each in standings):
        found.verdict = "no instrumented kernel has failed, and no launch was watched for a hang"
    found.evidence = [
        "a stray access that stays inside allocated memory is no error, and is not seen",
        *coverage.others(["heap"]),
    ]
    found.next = f"`hostcall leaks {name}` for memory, or compute-sanitizer for wrong results"
    return found
