"""What `hostcall run` says while its program lives: a fault that it outlives, and a hang."""

import contextlib
import math
import sys
import time

from hostcall.errors import HostcallError
from hostcall.facts.run import Run
from hostcall.wire.jobs import runs
from hostcall.wording.text import remark
from hostcall_client.daemons import Daemons
from hostcall_client.render import show
from hostcall_client.run import telling
from hostcall_client.run.reports import Reports

_POLL_SECONDS, _LEAST_PAUSE = 0.5, 0.05
# Most programs end sooner after a fault, which is then explained last, below their traceback.
_ENDING_SECONDS = 3.0
_LOOKING_SECONDS = 20.0  # in case a companion has died before it could say that it had finished


def watch(settings: runs.Settings, hang: float | None, reports: Reports) -> None:
    """Until the program has ended. `hang` is the seconds of `--hang`."""
    token, read = settings.tokens[-1], 0
    fault_due, hang_due = math.inf, time.monotonic() + (hang or math.inf)
    while not reports.ended.wait(
        min(max(hang_due - time.monotonic(), _LEAST_PAUSE), _POLL_SECONDS)
    ):
        now, size = time.monotonic(), reports.size()
        if any(isinstance(event, runs.Failed) for event in reports.events(read)):
            fault_due = min(fault_due, now + _ENDING_SECONDS)
        read = size
        if now >= fault_due and (now >= fault_due + _LOOKING_SECONDS or not _is_looking(reports)):
            fault_due = math.inf
            _tell_of_fault(_facts(token), reports)
        if hang and now >= hang_due:
            hang_due = now + _tell_of_hang(_facts(token), hang, reports)


def _is_looking(reports: Reports) -> bool:
    looks = {each.job: each.is_done for each in reports.events() if isinstance(each, runs.Looking)}
    return not all(looks.values())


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


def _tell_of_hang(run: Run, seconds: float, reports: Reports) -> float:
    """Returns the seconds until it may be one, which are for ever once it has been told."""
    if run.quiet_seconds < seconds:
        return seconds - run.quiet_seconds
    if not reports.ended.is_set():
        remark(f"no stream has moved for {seconds:g} s")
        with contextlib.redirect_stdout(sys.stderr):  # standard output is the program's
            show.where(run, run.streams(), run.warps)
    return math.inf
