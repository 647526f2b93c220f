"""A GPU of the program, as its companion uses it."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from contextlib import AbstractContextManager

from hostcall import _native
from hostcall.devices.gpu import GpuDevice
from hostcall.devices.heaps import Heap
from hostcall.interposer.companion.remote_driver import RemoteDriver


class RemoteDevice(GpuDevice):
    """One of the program's contexts, which stays the program's to destroy."""

    is_remote = True

    def __init__(self, driver: RemoteDriver, index: int, context: int, id: int) -> None:
        self.id = id
        self.remote = driver.within(context)
        self.header = 0  # the segment's address there
        self.on_holding: Callable[[int], None] | None = None
        self._held = 0
        super().__init__(self.remote, index, context)

    def hold(self, more: int) -> None:
        """Counts bytes that the job has taken on the card, and gives `on_holding` their sum."""
        self._held += more
        if self.on_holding:
            self.on_holding(self._held)

    def zeros(self, size: int) -> int:
        address = super().zeros(size)
        self.hold(size)
        return address

    def current(self) -> AbstractContextManager[object]:
        return contextlib.nullcontext()

    def _pin(self, segment: _native.Segment, memfd: int) -> int:
        self.header = self.remote.map(memfd, segment.size)
        return self.register(self.header, segment.size)

    def _unpin(self, segment: _native.Segment) -> None:
        self.driver.invoke("cancel_heap_fallback", self.id)
        self.driver.call("cuMemHostUnregister", self.header)
        self.driver.invoke("munmap", self.header, segment.size)
        self.header = 0

    def heap_started(self, heap: Heap) -> None:
        choice = self.runtime_context + _native.CHOSEN_HEAP_OFFSET
        ranges = (heap.base, heap.bits, heap.groups)
        self.driver.invoke("plan_heap_fallback", self.id, self.header, *ranges, choice, self.stream)

    def _range(self, address: int, properties: bytes, access: bytes, count: int) -> _native.Range:
        """The interposer has it, so that it can go on growing without us."""
        parts = (properties, len(properties), access, len(access), count)
        self.driver.invoke("adopt_range", self.id, address, *parts)

        def back(at: int, size: int) -> bool:
            is_backed = self.driver.invoke("extend_range", self.id, address, at + size - address)
            if is_backed and count == 1:  # memory of the host has two who may access it
                self.hold(size)
            return bool(is_backed)

        return _native.backed_by(address, back)
