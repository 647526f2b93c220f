"""Running programs that fail on the GPU, and stopping at the first sign that it is stuck.

Faults of several processes at once can leave the GPU unusable: see docs/reference/limits.md."""

from __future__ import annotations

import subprocess
import sys
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")


def outcomes(title: str, plant: Callable[[int], T], count: int, at_once: int) -> list[T]:
    """Of `plant` for each number below `count`. It must run its program with a timeout."""
    has_hung = threading.Event()

    def unless_stuck(number: int) -> list[T]:
        if has_hung.is_set():
            return []
        sys.stderr.write(f"{title}: starting {number}\n")
        try:
            return [plant(number)]
        except subprocess.TimeoutExpired as error:
            has_hung.set()
            sys.stderr.write(f"{title}: {number} has not ended in {error.timeout:.0f} s\n")
            return []

    with ThreadPoolExecutor(at_once) as pool:
        found = [each for one in pool.map(unless_stuck, range(count)) for each in one]
    if has_hung.is_set():
        sys.exit("No more faults are planted, since the GPU may be stuck. Look for Xid in `dmesg`.")
    return found
