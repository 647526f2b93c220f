"""The event loop's side of the native polling threads."""

import asyncio
import contextlib
import os
import select
from collections.abc import Callable

from hostcall_service import _native

_MAX_THREADS = 4


def is_ready(descriptor: int, event: int) -> bool:
    """Whether the descriptor has that poll event now."""
    poll = select.poll()
    poll.register(descriptor, event)
    return bool(poll.poll(0))


class Polling:
    """Runs the threads that drain segments, and wakes those who wait for what they store."""

    def __init__(self) -> None:
        self._wake = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
        threads = max(1, min(_MAX_THREADS, len(os.sched_getaffinity(0)) // 2))
        self.poller = _native.Poller(threads, self._wake)
        self._waiting: dict[asyncio.Future[None], Callable[[], bool]] = {}
        self._loop = asyncio.get_running_loop()
        self._loop.add_reader(self._wake, self._stored)

    async def until(self, ready: Callable[[], bool], seconds: float) -> None:
        """Waits up to `seconds` for `ready`, which is tried whenever something is stored."""
        future: asyncio.Future[None] = self._loop.create_future()
        self._waiting[future] = ready
        try:
            self.poller.arm()
            if not ready():
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(seconds):
                        await future
        finally:
            del self._waiting[future]

    def recheck(self) -> None:
        """Wakes the callers of `until` whose condition now holds."""
        if self._waiting:
            self.poller.arm()  # first, or what is stored during the checks would wake nobody
        for future, ready in self._waiting.items():
            if not future.done() and ready():
                future.set_result(None)

    def close(self) -> None:
        self.poller.stop()
        self._loop.remove_reader(self._wake)
        os.close(self._wake)

    def _stored(self) -> None:
        os.eventfd_read(self._wake)
        self.recheck()
