"""Telling of each hang once, while the program lives."""

import contextlib
import sys
import time

from hostcall import diagnosis
from hostcall.diagnosis.hangs import standstill
from hostcall.facts.run import Run
from hostcall.wording.text import remark
from hostcall_client.render import show
from hostcall_client.run import telling
from hostcall_client.run.reports import Reports

_WITH_NO_FLAG_SECONDS = 60.0
_MOST_ROWS = 8  # of the table of streams. The finding groups the ranks.


class HangReports:
    """`given` is the seconds of `--hang`, with which an idle GPU counts too."""

    def __init__(self, given: float | None, reports: Reports) -> None:
        self.seconds = given or _WITH_NO_FLAG_SECONDS
        self._counts_idle = bool(given)
        self._reports = reports
        self._told_at = 0.0

    def tell(self, run: Run) -> float:
        """If it is time to. Returns the seconds until it may next be."""
        now = time.time()
        positions = [standstill.position_now(job) for job in run.jobs if job.is_running]
        stood = [each.seconds for each in positions if each.state in ("kernel", "collective")]
        with_no_launch = min((each.seconds for each in positions if each.stall), default=0.0)
        quiet = run.quiet_seconds if run.streams() else with_no_launch
        stood += [quiet] * self._counts_idle
        if self._counts_idle and quiet >= self.seconds:  # its host may have gone on to another wait
            waits = [
                now - each.stall.seen for each in positions if each.stall and each.state == "host"
            ]
            stood += [min(waits)] if len(waits) == len(positions) else []
        # What had begun before the last report has been told.
        longest = max((each for each in stood if now - each > self._told_at), default=0.0)
        if longest < self.seconds:
            return self.seconds - longest
        self._told_at = now
        with self._reports.speaking:
            if not self._reports.ended.is_set():
                self._say(run, is_quiet=self._counts_idle and quiet >= self.seconds)
        return self.seconds

    def _say(self, run: Run, is_quiet: bool) -> None:
        what = "no stream has moved" if is_quiet else "a kernel or a collective has stood"
        remark(f"{what} for {self.seconds:g} s")
        if len(streams := run.streams()) <= _MOST_ROWS:
            with contextlib.redirect_stdout(sys.stderr):  # standard output is the program's
                show.progress(streams, run.warps)
        if finding := diagnosis.explain_hang(run):
            telling.tell(finding)
