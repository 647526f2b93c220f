"""A follower's wait for a job to print more."""

from __future__ import annotations

import time
from collections.abc import Awaitable, Callable

from hostcall.wire.queries import control
from hostcall_service.query import pages
from hostcall_service.store.catalog import Store
from hostcall_service.system.config import Config

# Waits up to some seconds for a condition, which it tries whenever something is stored.
WaitUntil = Callable[[Callable[[], bool], float], Awaitable[None]]

_TICK_SECONDS = 10.0


def shortened(seconds: float, now: float) -> float:
    """A long wait ends at a tick of the clock, so that idle followers ask again together.
    Waking for each alone would cost the daemon more than answering does."""
    return seconds - (now + seconds) % _TICK_SECONDS if seconds >= 2 * _TICK_SECONDS else seconds


class Followers:
    """Holds a `tail -f` request until its jobs have printed. That is apart from making the page, so
    that a waiting request holds no memory for one."""

    def __init__(self, store: Store, wait_until: WaitUntil, config: Config) -> None:
        self._store = store
        self._wait_until = wait_until
        self._most_seconds = config.long_poll_seconds

    async def wait(self, request: control.Read, uid: int) -> bool:
        """Returns whether there is news. If not, the request's time has passed."""
        wanted = [(request.job, request.cursor[1]), *request.others.items()]
        watched = [(self._store.get(job, uid), sequence) for job, sequence in wanted]

        def has_news() -> bool:
            return any(pages.has_news(job, sequence) for job, sequence in watched)

        seconds = min(request.wait, self._most_seconds)
        await self._wait_until(has_news, shortened(seconds, time.monotonic()))
        return has_news()
