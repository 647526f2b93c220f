"""Telling a job's own code what went wrong: errors to raise, and warnings given once."""

from __future__ import annotations

import collections
import dataclasses
import inspect
import linecache
import os
import warnings
from collections.abc import Callable

from hostcall import _native, paths
from hostcall.core.daemon_link import DaemonLink
from hostcall.error_text import with_origin
from hostcall.errors import HostcallError, HostcallWarning, KernelError
from hostcall.faults import Fault
from hostcall.kernel_names import short_name
from hostcall.text import counted, indented
from hostcall.wire import control, notes
from hostcall.wire.connection import Connection
from hostcall.wire.reports import ErrorGroup, group_key

_PACKAGE = f"{paths.PACKAGE}{os.sep}"
_UNWRITABLE = "the store has no room or cannot be written: `hostcall ps` says which"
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

    def __init__(self, link: DaemonLink, patience: float, say: Callable[[str], None]) -> None:
        self._link = link
        self._patience = patience
        self._say = say
        self._connection = Connection(link.home, patience, max(patience, 10.0))
        self._losses_told = collections.Counter[object]()
        self._failures_told: set[object] = set()

    def warn_of_stall(self) -> None:
        why = f" ({self._link.trouble})" if self._link.trouble else ""
        self._say(
            f"the daemon has stored nothing for {self._patience:g} s{why}: "
            "records wait for it in the rings, and what does not fit there is dropped"
        )

    def warn_of_no_echo(self) -> None:
        self._say(f"the daemon is not echoing: `hostcall tail {self._link.id}` has the output")

    def warn_of_losses(self) -> None:
        segment = self._link.segment
        for ring, noun in _RECORDS.items():
            if newly := self._newly_lost((ring, "dropped"), segment.dropped(ring)):
                self._say(f"{counted(newly, noun)} dropped, because the ring was full")
            if newly := self._newly_lost((ring, "discarded"), segment.discarded(ring)):
                why = self._link.home_trouble() or _UNWRITABLE
                self._say(f"{counted(newly, noun)} dropped, because {why}")

    def warn_of_unechoed(self, skipped: int) -> None:
        segment = self._link.segment
        known = segment.dropped(_native.PRINT_RING) + segment.discarded(_native.PRINT_RING)
        if newly := self._newly_lost("evicted", skipped - known):
            calls = counted(newly, "printf call")
            self._say(f"{calls} evicted from the store before the echo came")

    def warn_of_failures(self) -> None:
        for group in self._groups():
            site = group_key(group)
            if group.kind not in notes.FATAL_KINDS and site not in self._failures_told:
                self._failures_told.add(site)
                self._say(str(group))

    def kernel_error(self, fault: Fault, daemon_stalled: bool) -> KernelError:
        """From the failures that the device described, or else from the fault alone."""
        groups = [] if daemon_stalled else self._groups()
        fatal = [group for group in groups if group.kind in notes.FATAL_KINDS]
        if not fatal:
            names = tuple(map(short_name, fault.candidates))
            text = f"{fault.kind}: {dataclasses.replace(fault, candidates=names)}"
            return KernelError(indented(text), fault.kind, fault.kernel)
        first = fatal[0]
        text = "\n".join(indented(with_origin(group, linecache.getline)) for group in fatal[:10])
        block = first.threads[0].block if first.threads else None
        thread = first.threads[0].thread if first.threads else None
        where = (first.kernel, first.file, first.line)
        return KernelError(text, first.kind, *where, block, thread, first.count)

    def close(self) -> None:
        self._connection.close()

    def _newly_lost(self, how: object, total: int) -> int:
        newly = max(total - self._losses_told[how], 0)
        self._losses_told[how] += newly
        return newly

    def _groups(self) -> list[ErrorGroup]:
        try:
            return self._connection.rows(control.GetErrors(job=self._link.id), ErrorGroup)
        except HostcallError as error:
            self._say(f"a kernel has failed, and the daemon cannot say how: {error}")
            return []
