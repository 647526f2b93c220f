"""Memory for the first job's segment, made while the driver makes the context.

Pinning a segment would otherwise spend most of its time on getting the pages and clearing them,
which the program would wait for.
"""

import contextlib
import mmap
import os
import threading
from collections.abc import Iterator

from hostcall import _native
from hostcall.system import memory_files


class EarlySegment:
    """It is made at most once, and only before the first job."""

    def __init__(self, shift: int) -> None:
        self._size = _native.segment_bytes(shift)
        self._descriptor: int | None = None
        self._is_wanted = True
        self._lock = threading.Lock()

    def make(self) -> None:
        """For a thread that nobody waits for. If it fails, the daemon makes the segment."""
        with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
            with self._lock:
                if not self._is_wanted:
                    return
                self._is_wanted = False
                self._descriptor = memory_files.create_sealed("hostcall", self._size)
                stack.callback(os.close, own := os.dup(self._descriptor))
            mmap.mmap(own, self._size, mmap.MAP_SHARED | mmap.MAP_POPULATE).close()

    @contextlib.contextmanager
    def taken(self) -> Iterator[int | None]:
        """Its descriptor, whether or not all of its pages are there yet."""
        with self._lock:
            descriptor, self._descriptor, self._is_wanted = self._descriptor, None, False
        try:
            yield descriptor
        finally:
            if descriptor is not None:
                os.close(descriptor)
