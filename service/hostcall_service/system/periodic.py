"""Work that the daemon does again and again."""

import asyncio
import time
from collections.abc import Awaitable, Callable

import structlog

_QUIET_SECONDS = 10.0  # how long a change keeps the pause short, and the longest pause

log = structlog.get_logger()


def until_tick(seconds: float) -> float:
    """The time to the clock's next multiple of that. Loops that wait so wake together, and waking
    is most of what an idle daemon costs."""
    return seconds - time.monotonic() % seconds


class Backoff:
    """A pause between runs of periodic work, which grows long while `activity()` stays the same."""

    def __init__(self, seconds: float, activity: Callable[[], object]) -> None:
        self._seconds = seconds
        self._activity = activity
        self._seen = activity()
        self._changed = time.monotonic()

    async def pause(self) -> None:
        began = time.monotonic()
        while True:
            await asyncio.sleep(until_tick(self._seconds))
            now = time.monotonic()
            if (activity := self._activity()) != self._seen:
                self._seen = activity
                self._changed = now
            if now - self._changed < _QUIET_SECONDS or now - began > _QUIET_SECONDS:
                return


async def repeat(work: Callable[[], Awaitable[None]], pause: Callable[[], Awaitable[None]]) -> None:
    while True:
        try:
            await work()
        except Exception:
            log.exception("periodic work failed", work=work.__qualname__)
            await asyncio.sleep(1.0)
        await pause()
