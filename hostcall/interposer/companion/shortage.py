"""Noting who else holds the card, when a job finds no room on it."""

import contextlib
import functools
import math
import os
import time
from collections.abc import Callable
from pathlib import Path

from hostcall.driver import Driver, nvml
from hostcall.facts.shortage import OtherProcess
from hostcall.interposer.companion.after_fault.pending import Pending
from hostcall.system import processes
from hostcall.wire.jobs import notes
from hostcall.wording.text import decode

_MOST_LISTED = 16
_FIRST_PAUSE, _LONGEST_PAUSE = 1.0, 600.0  # seconds, since a healthy program can fail very often


class Neighbours:
    """It asks NVML on a thread, so that the program waits for that only as it ends."""

    def __init__(
        self, driver: Driver, device: int, pid: int, write: Callable[[notes.Note], None]
    ) -> None:
        self._bus_id, self._pid, self._write = driver.bus_id(device), pid, write
        self._asking: Pending[None] | None = None
        self._is_stale = False
        self._due, self._pause = -math.inf, _FIRST_PAUSE

    def look(self) -> None:
        self._is_stale = time.monotonic() < self._due
        if self._bus_id and not self._is_stale:
            self._due, self._pause = (
                time.monotonic() + self._pause,
                min(2 * self._pause, _LONGEST_PAUSE),
            )
            self._asking = Pending(functools.partial(self._ask, self._bus_id), nvml.SECONDS)

    def finish(self) -> None:
        if self._is_stale:
            self._due = -math.inf
            self.look()
        if self._asking:
            self._asking.result(if_late=None)

    def _ask(self, bus_id: str) -> None:
        held = nvml.memory_by_process(bus_id)
        own = held.pop(self._pid, None)
        most_first = sorted(held, key=lambda pid: -(held[pid] or 0))[:_MOST_LISTED]
        self._write(notes.Neighbours([OtherProcess(p, held[p], _name(p)) for p in most_first], own))


def _name(pid: int) -> str | None:
    """In a container, NVML's number can be that of another process, which then has no driver."""
    with contextlib.suppress(OSError):
        is_ours = os.stat(f"/proc/{pid}").st_uid == os.getuid()
        if is_ours and any(b"/libcuda.so" in each.path for each in processes.mappings(pid)):
            return decode(Path(f"/proc/{pid}/comm").read_bytes().strip())
    return None
