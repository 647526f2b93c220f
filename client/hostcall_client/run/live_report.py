"""What `hostcall run` says while its program lives: a fault that it outlives, and a hang."""

import contextlib
import math
import time

from hostcall.errors import HostcallError
from hostcall.facts.run import Run
from hostcall.wire.jobs import runs
from hostcall_client.daemons import Daemons
from hostcall_client.run import telling
from hostcall_client.run.hang_reports import HangReports
from hostcall_client.run.reports import Reports

_POLL_SECONDS, _LEAST_PAUSE = 0.5, 0.05
# Most programs end sooner after a fault, which is then explained last, below their traceback.
_ENDING_SECONDS = 3.0


def watch(settings: runs.Settings, reports: Reports) -> None:
    """Until the program has ended."""
    token, read, hangs = settings.tokens[-1], 0, HangReports(settings.hang, reports)
    fault_due, hang_due = math.inf, time.monotonic() + hangs.seconds
    while not reports.ended.wait(
        min(max(hang_due - time.monotonic(), _LEAST_PAUSE), _POLL_SECONDS)
    ):
        now, size = time.monotonic(), reports.size()
        if any(isinstance(event, runs.Failed) for event in reports.events(read)):
            fault_due = min(fault_due, now + _ENDING_SECONDS)
        read = size
        if now >= fault_due and not _is_looking(reports, now - fault_due):
            fault_due = math.inf
            _tell_of_fault(_facts(token), reports)
        if now >= hang_due:  # with no job, a daemon that has left is not started again
            hang_due = now + (hangs.tell(_facts(token)) if size else hangs.seconds)


def _is_looking(reports: Reports, waited: float) -> bool:
    """A companion can die before it has said that it has finished."""
    from hostcall.postmortem.rerun import plan  # few runs need it

    looks = {each.job: each.is_done for each in reports.events() if isinstance(each, runs.Looking)}
    return waited < plan.LONGEST_SECONDS and not all(looks.values())


def _facts(token: str) -> Run:
    # A daemon that is away may be back by the next time, or by the end.
    with contextlib.suppress(HostcallError), contextlib.closing(Daemons()) as daemons:
        return daemons.run_under(token)
    return Run.of([])


def _tell_of_fault(run: Run, reports: Reports) -> None:
    # The program may yet get over a failed allocation.
    run = run.with_failures(run.kernel_failures)
    with reports.speaking:
        if reports.ended.is_set():
            return
        explained = {each.job for each in reports.events() if isinstance(each, runs.Explained)}
        if finding := telling.fatal_finding(telling.untold(run, explained)):
            telling.tell(finding)
            for job in {each.job for each in run.failures if each.is_fatal}:
                runs.report(runs.Explained(job), reports.path)
