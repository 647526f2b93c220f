"""Work that the daemon does again and again."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Awaitable, Callable

import structlog

_LIVELY_SECONDS = 10.0  # how long a change keeps up the pace, and the longest rest

log = structlog.get_logger()


class Pace:
    """The pause of a chore that looks at every job, and so should rest while they all do."""

    def __init__(self, seconds: float, sign: Callable[[], object]) -> None:
        self._seconds, self._sign = seconds, sign
        self._seen, self._changed = sign(), time.monotonic()

    async def pause(self) -> None:
        began = time.monotonic()
        while True:
            await asyncio.sleep(self._seconds)
            now, before, self._seen = time.monotonic(), self._seen, self._sign()
            if self._seen != before:
                self._changed = now
            if now - self._changed < _LIVELY_SECONDS or now - began > _LIVELY_SECONDS:
                return


async def repeat(
    chore: Callable[[], Awaitable[None]], pause: Callable[[], Awaitable[None]]
) -> None:
    while True:
        try:
            await chore()
        except Exception:
            log.exception("a chore failed", chore=chore.__qualname__)
            await asyncio.sleep(1.0)
        await pause()
