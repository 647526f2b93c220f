"""The program has failed, and none of the rules before this one explains why."""

import signal

from hostcall.diagnosis import coverage, stalls
from hostcall.diagnosis.finding import Finding
from hostcall.facts.run import Run


def rule(run: Run) -> Finding | None:
    end = next((job.run_end for job in run.jobs if job.run_end and job.run_end.status), None)
    # With no `run` left to tell, a process's own status must do.
    exited = [job for job in run.jobs if job.exited_with_failure and not job.run_end]
    lost = [job for job in run.jobs if job.info.state == "lost"]
    if not (end or exited or lost):
        return None
    first = min(lost or exited, key=lambda job: job.info.ended or 0, default=None)
    finding = Finding(
        kind="lost" if lost else "failed",
        verdict="the program failed, and hostcall saw no cause on the GPU",
        next="read the program's own messages, for an error on the host",
        job=first,
    )
    if end:
        finding.evidence.append(_ending(end.status))
    if first:
        who = run.name_of(first) if len(run.jobs) > 1 else "its process"
        how = f"{who} ended abruptly" if lost else f"{who} exited with a failure"
        if lost and not end:  # which a program may do to its workers
            finding.verdict = f"{how}, and hostcall saw no cause on the GPU"
        elif len(run.jobs) > 1 or not end:
            finding.evidence.append(how)
        finding.evidence += [stalls.state_of(first)] if first.streams else []
    if end and end.status in (-signal.SIGKILL, 128 + signal.SIGKILL):
        finding.next = "see who killed it: a scheduler's limit, or in `dmesg` a lack of host memory"
    finding.evidence += coverage.watched(run)
    return finding


def _ending(status: int) -> str:
    if status > 0:
        return f"it exited with status {status}"
    names = {each.value: each.name for each in signal.Signals}
    return f"it was ended by {names.get(-status, f'signal {-status}')}"
