"""Threads for whatever reads files, shared so that nobody's flood takes them all."""

import asyncio
import collections
from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar, TypeVarTuple

T = TypeVar("T")
Arguments = TypeVarTuple("Arguments")

_THREADS = 1024
_THREADS_PER_KIND = 8


class Workers:
    """A thread pool of which each user gets a few threads for each kind of work."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._loop.set_default_executor(ThreadPoolExecutor(_THREADS, "hostcall-work"))
        self._slots = collections.defaultdict[Hashable, asyncio.Semaphore](
            lambda: asyncio.Semaphore(_THREADS_PER_KIND)
        )

    async def run(
        self, kind: Hashable, function: Callable[[*Arguments], T], *arguments: *Arguments
    ) -> T:
        """Calls the function on a thread. `kind` names the work and the user that it is for."""
        async with self._slots[kind]:
            return await self._loop.run_in_executor(None, function, *arguments)
