"""`hostcall run --hang`: saying once where a run stands, when no stream of it moves."""

from __future__ import annotations

import contextlib
import sys
import threading
from collections.abc import Iterator

from hostcall.errors import HostcallError
from hostcall.wire.jobs import runs
from hostcall.wire.queries import control
from hostcall.wording.text import remark
from hostcall_client.daemons import Daemons
from hostcall_client.diagnosis.standing import Standing
from hostcall_client.render import show
from hostcall_client.run.reports import Reports

_LEAST_PAUSE = 0.05


def watch(settings: runs.Settings, seconds: float | None, reports: Reports) -> None:
    """Until it has reported, or the program has ended."""
    if not seconds:
        return
    token, ended = settings.tokens[-1], reports.ended
    pause = seconds
    while not ended.wait(min(max(pause, _LEAST_PAUSE), threading.TIMEOUT_MAX)):
        standings = [*_standings(token)]
        running = (each for each in standings if each.streams and each.job.state == "running")
        quiet = min((each.quiet_seconds for each in running), default=0.0)
        if quiet >= seconds and not ended.is_set():
            remark(f"no stream has moved for {seconds:g} s")
            with contextlib.redirect_stdout(sys.stderr):  # standard output is the program's
                show.where(standings)
            return
        pause = seconds - quiet


def _standings(token: str) -> Iterator[Standing]:
    # A daemon that is away may be back by the next time.
    with contextlib.suppress(HostcallError), contextlib.closing(Daemons()) as daemons:
        jobs = daemons.find(control.Find(under=token))[::-1]
        yield from [Standing.of(daemons, job) for job in jobs]
