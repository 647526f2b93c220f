"""Telling a job's own code what went wrong: errors to raise, and warnings given once."""

from __future__ import annotations

import collections
import dataclasses
import inspect
import os
import warnings
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from hostcall import _native
from hostcall.core.daemon_link import DaemonLink
from hostcall.devices.echo import Echo
from hostcall.driver.faults import Fault
from hostcall.errors import HostcallError, HostcallWarning, KernelError
from hostcall.system import paths
from hostcall.wire.jobs import notes
from hostcall.wire.jobs.printf_problems import problems_of
from hostcall.wording.kernel_names import short_name
from hostcall.wording.text import counted, indented, remark

if TYPE_CHECKING:
    from hostcall.facts.run import Run
    from hostcall.wire.queries.connection import Connection

_PACKAGE = f"{paths.PACKAGE}{os.sep}"
_REPLY_SECONDS = 10.0
_UNWRITABLE = "it has no room, cannot be written or had no daemon: `hostcall ps` says which"
_RECORDS = {
    _native.PRINT_RING: "printf call",
    _native.HEAP_RING: "heap record",
    _native.FAILURE_RING: "failure record",
    _native.NOTE_RING: "note",
}


def warn(text: str) -> None:
    """Warns at the user's line that called into hostcall."""
    level = 1
    frame = inspect.currentframe()
    while frame and frame.f_code.co_filename.startswith(_PACKAGE):
        level += 1
        frame = frame.f_back
    warnings.warn(indented(text), HostcallWarning, stacklevel=level)


class Reporter:
    """Words a job's failures and losses, and remembers which it has told of."""

    def __init__(self, link: DaemonLink, say: Callable[[str], None]) -> None:
        self._link = link
        self._patience = link.patience
        self._say = say
        self._connection: Connection | None = None
        self._losses_told = collections.Counter[object]()
        self._failures_told: set[object] = set()

    def warn_of_stall(self) -> None:
        why = f" ({self._link.trouble})" if self._link.trouble else ""
        self._say(
            f"the daemon has stored nothing for {self._patience:g} s{why}: "
            "records wait for it in the rings, and what does not fit there is dropped"
        )

    def warn_of_losses(self) -> None:
        segment = self._link.segment
        for ring, noun in _RECORDS.items():
            if newly := self._newly_lost((ring, "dropped"), segment.dropped(ring)):
                self._say(f"{counted(newly, noun)} dropped, because the ring was full")
            if newly := self._newly_lost((ring, "discarded"), segment.discarded(ring)):
                why = self._link.home_trouble() or _UNWRITABLE
                self._say(f"{counted(newly, noun)} dropped from the store, because {why}")

    def warn_of_echo(self, echo: Echo, sites: Sequence[notes.Site]) -> None:
        for index, bits in echo.problems().items():
            for problem in problems_of(sites[index] if index < len(sites) else notes.Site(), bits):
                if problem not in self._failures_told:
                    self._failures_told.add(problem)
                    remark(problem)
        if newly := self._newly_lost("unechoed", echo.left_out()):
            self._say(
                f"{counted(newly, 'printf call')} not echoed, because the output stood still for "
                f"{self._patience:g} s: `hostcall tail {self._link.id}` has them"
            )

    def warn_of_failures(self) -> None:
        from hostcall import diagnosis
        from hostcall.views import screen

        run = self.facts()
        for failure in run.kernel_failures:
            if not failure.is_fatal and failure.key not in self._failures_told:
                self._failures_told.add(failure.key)
                self._say(screen.headline(diagnosis.explain(run, failure)))

    def kernel_error(self, fault: Fault, asks_daemon: bool) -> KernelError:
        """From what the daemon has, or else from the fault alone."""
        run = self.facts() if asks_daemon else None
        if not run or not (fatal := [each for each in run.kernel_failures if each.is_fatal]):
            names = tuple(map(short_name, fault.candidates))
            text = f"{fault.kind}: {dataclasses.replace(fault, candidates=names)}"
            return KernelError(indented(text), fault.kind, fault.kernel)
        from hostcall import diagnosis
        from hostcall.views import screen

        text = "\n".join(screen.entry(diagnosis.explain(run, each)) for each in fatal[:10])
        first = fatal[0]
        block = first.threads[0].block if first.threads else None
        thread = first.threads[0].thread if first.threads else None
        where = (first.kernel, first.file, first.line)
        return KernelError(text, first.kind, *where, block, thread, first.count)

    def close(self) -> None:
        if self._connection:
            self._connection.close()

    def _newly_lost(self, how: object, total: int) -> int:
        newly = max(total - self._losses_told[how], 0)
        self._losses_told[how] += newly
        return newly

    def facts(self) -> Run:
        # A job in which nothing fails needs none of these, and no connection.
        from hostcall.facts.run import Run
        from hostcall.wire.queries import asking
        from hostcall.wire.queries.connection import Connection

        if not self._connection:  # it is kept, since a check can fail in every step of a loop
            seconds = max(self._patience, _REPLY_SECONDS)
            self._connection = Connection(self._link.home, self._patience, seconds)
        try:
            return asking.run_of_job(self._connection, self._link.id)
        except HostcallError as error:
            self._say(f"a kernel has failed, and the daemon cannot say how: {error}")
            return Run.of([])
