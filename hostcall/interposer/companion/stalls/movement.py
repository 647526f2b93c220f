"""Whether a process gets anywhere: on its GPUs, and on the CPU."""

import contextlib
import time
from collections.abc import Mapping

from hostcall.system import processes
from hostcall.wire.layouts.launch_log import StreamSlot

_COMPUTING_SHARE = 0.2  # of a core. A loop that sleeps and polls takes much less.


class Movement:
    """`since` is when anything last moved, or else the busy stream that has stood longest."""

    def __init__(self) -> None:
        self.since = self.checked = self._moved = time.time()
        self.is_idle = True
        self._last: object = None
        self._busy: dict[tuple[int, int, int], float] = {}  # by log, slot and progress

    def check(self, now: float, logs: Mapping[int, Mapping[int, StreamSlot]], other: int) -> None:
        """`other` is a count that changes with any other kind of progress."""
        slots = [(log, at, slot) for log, each in logs.items() for at, slot in each.items()]
        state = other, [(slot.last, slot.progress) for _, _, slot in slots]
        if state != self._last:
            self._last, self._moved = state, now
        busy = ((log, at, slot.progress) for log, at, slot in slots if slot.last > slot.done)
        self._busy = {key: self._busy.get(key, now) for key in busy}
        self.since = min([self._moved, *self._busy.values()])
        self.checked, self.is_idle = now, not self._busy


class ProcessorUse:
    """Of a process and its descendants, from one question to the next."""

    def __init__(self, pid: int) -> None:
        self._pid = pid
        self._last: tuple[float, float, bool] | None = None

    def forget(self) -> None:
        self._last = None

    def is_computing(self, descendants: list[int]) -> bool | None:
        """None the first time. On a crowded host, a thread can compute and get little time."""
        used, is_ready = 0.0, False
        for pid in (self._pid, *descendants):
            with contextlib.suppress(OSError):
                used += processes.processor_seconds(pid)
        with contextlib.suppress(OSError):
            is_ready = processes.thread(self._pid, self._pid).is_running
        last, self._last = self._last, (now := time.monotonic(), used, is_ready)
        if not last:
            return None
        return used - last[1] >= _COMPUTING_SHARE * (now - last[0]) or (is_ready and last[2])
