"""Telling a job's own code what went wrong: errors to raise, and warnings given once."""

from __future__ import annotations

import collections
import inspect
import os
import warnings
from collections.abc import Callable, Collection

import msgspec

from hostcall import _native, paths
from hostcall.devices.device import DeviceFault
from hostcall.errors import HostcallError, HostcallWarning, KernelError
from hostcall.text import counted, indented
from hostcall.wire import control, notes
from hostcall.wire.connection import Connection
from hostcall.wire.reports import ErrorGroup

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
    level, frame = 1, inspect.currentframe()
    while frame and frame.f_code.co_filename.startswith(_PACKAGE):
        level, frame = level + 1, frame.f_back
    warnings.warn(indented(text), HostcallWarning, stacklevel=level)


class Reporter:
    def __init__(self, connection: Connection, job: str, say: Callable[[str], None]) -> None:
        self.connection, self._job, self._say = connection, job, say
        self._told = collections.Counter[tuple[str, str]]()
        self._warned: set[object] = set()

    def stall(self, patience: float, trouble: str | None) -> None:
        why = f" ({trouble})" if trouble else ""
        self._say(
            f"the daemon has stored nothing for {patience:g} s{why}: "
            "records wait for it in the rings, and what does not fit there is dropped"
        )

    def losses(self, segment: _native.Segment, home_trouble: Callable[[], str | None]) -> None:
        for ring, noun in _RECORDS.items():
            self._lost(noun, "dropped, because the ring was full", segment.dropped(ring))
            if newly := self._newly_lost(noun, "discarded", segment.discarded(ring)):
                why = home_trouble() or _UNWRITABLE
                self._say(f"{counted(newly, noun)} dropped, because {why}")

    def unechoed(self, segment: _native.Segment, skipped: int) -> None:
        known = segment.dropped(_native.PRINT_RING) + segment.discarded(_native.PRINT_RING)
        self._lost("printf call", "evicted from the store before the echo came", skipped - known)

    def _lost(self, noun: str, how: str, total: int) -> None:
        if newly := self._newly_lost(noun, how, total):
            self._say(f"{counted(newly, noun)} {how}")

    def _newly_lost(self, noun: str, how: str, total: int) -> int:
        newly = max(total - self._told[noun, how], 0)
        self._told[noun, how] += newly
        return newly

    def warn_of_failures(self) -> None:
        for group in self._groups():
            site = group._key()
            if group.kind not in notes.FATAL_KINDS and site not in self._warned:
                self._warned.add(site)
                self._say(str(group))

    def fault_note(self, fault: DeviceFault, launched: Collection[str]) -> notes.Fault:
        names = sorted(launched)
        message = str(fault)
        if names:
            message += f"; launched since the last synchronize: {', '.join(names)}"
        kernel = names[0][:1000] if len(names) == 1 else None
        return notes.Fault("assert" if fault.assertion else "fault", message[:4000], kernel)

    def kernel_error(
        self, fault: DeviceFault, launched: Collection[str], stalled: bool
    ) -> KernelError:
        fatal = [] if stalled else [g for g in self._groups() if g.kind in notes.FATAL_KINDS]
        if not fatal:
            note = self.fault_note(fault, launched)
            return KernelError(indented(f"{note.kind}: {note.message}"), note.kind, note.kernel)
        first = fatal[0]
        block, thread = msgspec.structs.astuple(first.threads[0]) if first.threads else (None, None)
        text = "\n".join(indented(str(group)) for group in fatal[:10])
        where = (first.kernel, first.file, first.line)
        return KernelError(text, first.kind, *where, block, thread, first.count)

    def close(self) -> None:
        self.connection.close()

    def _groups(self) -> list[ErrorGroup]:
        try:
            return self.connection.rows(control.GetErrors(job=self._job), ErrorGroup)
        except HostcallError as error:
            self._say(f"a kernel has failed, and the daemon cannot say how: {error}")
            return []
