"""Threads for whatever reads files, shared so that nobody's flood takes them all."""

from __future__ import annotations

import asyncio
import collections
from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar, TypeVarTuple

T = TypeVar("T")
Arguments = TypeVarTuple("Arguments")

_THREADS, _LANE_THREADS = 1024, 8


class Workers:
    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._loop.set_default_executor(ThreadPoolExecutor(_THREADS, "hostcall-work"))
        self._lanes = collections.defaultdict[Hashable, asyncio.Semaphore](
            lambda: asyncio.Semaphore(_LANE_THREADS)
        )

    async def run(
        self, lane: Hashable, function: Callable[[*Arguments], T], *arguments: *Arguments
    ) -> T:
        """A lane is a kind of work and the user that it is for."""
        async with self._lanes[lane]:
            return await self._loop.run_in_executor(None, function, *arguments)
