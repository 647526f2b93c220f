"""A GPU of the program, and the echo of its job, as the companion uses them."""

from __future__ import annotations

import contextlib
import struct
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager

from hostcall import _native
from hostcall.devices.gpu import GpuDevice
from hostcall.devices.heaps import Heap
from hostcall.errors import HostcallError
from hostcall.interposer.companion.remote_driver import RemoteDriver
from hostcall.wire.jobs.options import Options

_PROBLEM = struct.Struct("<2I")
_MOST_PROBLEMS = 256


class RemoteEcho:
    """An Echo that runs in the program: see native/companion/output.h."""

    def __init__(self, driver: RemoteDriver, header: int, options: Options) -> None:
        self._invoke = driver.within(0).invoke
        self._job = header
        settings = (options.shift, int(options.patience * 1e9), options.echo_to == "stderr")
        if not self._invoke("hostcall_start_echo", self._job, *settings):
            raise HostcallError("the program is at its limit of threads")

    def set_format(self, site: int, format: bytes) -> None:
        self._invoke("hostcall_set_echo_format", self._job, site, format, len(format))

    def wait_until_shown(self, deadline: float) -> None:
        self._invoke("hostcall_show_echo", self._job)

    def problems(self) -> Mapping[int, int]:
        pairs = bytearray(_MOST_PROBLEMS * _PROBLEM.size)
        count = self._invoke("hostcall_echo_problems", self._job, pairs, _MOST_PROBLEMS)
        return dict(_PROBLEM.iter_unpack(pairs[: count * _PROBLEM.size]))

    def left_out(self) -> int:
        return self._invoke("hostcall_count_unechoed", self._job)

    def close(self, timeout: float) -> None:
        self._invoke("hostcall_show_echo", self._job)
        self._invoke("hostcall_stop_echo", self._job)


class RemoteDevice(GpuDevice):
    """One of the program's contexts, which stays the program's to destroy."""

    driver: RemoteDriver
    is_remote = True

    def __init__(self, driver: RemoteDriver, pid: int, index: int, context: int, id: int) -> None:
        self.id = id
        self.header = 0  # the segment's address there
        self.on_holding: Callable[[int], None] | None = None
        self._held = 0
        super().__init__(driver.within(context), index, context)
        self.pid = pid

    def start_echo(self, memfd: int, options: Options, escapes: bool) -> RemoteEcho:
        return RemoteEcho(self.driver, self.header, options)

    def hold(self, more: int) -> None:
        """Counts bytes that the job has taken on the card, and gives `on_holding` their sum."""
        self._held += more
        if self.on_holding:
            self.on_holding(self._held)

    def _allocate(self, size: int) -> int:
        address = super()._allocate(size)
        self.hold(size)
        return address

    def current(self) -> AbstractContextManager[object]:
        return contextlib.nullcontext()

    def _pin(self, segment: _native.Segment, memfd: int) -> int:
        self.header = self.driver.map(memfd, segment.size)
        return self.register(self.header, segment.size)

    def _unpin(self, segment: _native.Segment) -> None:
        self.driver.invoke("hostcall_cancel_fallback", self.id)
        self.driver.call("cuMemHostUnregister", self.header)
        self.driver.invoke("munmap", self.header, segment.size)
        self.header = 0

    def heap_started(self, heap: Heap) -> None:
        choice = self.runtime_context + _native.CHOSEN_HEAP_OFFSET
        plan = (self.header, heap.base, heap.bits, heap.groups, choice, self.stream)
        self.driver.invoke("hostcall_plan_fallback", self.id, *plan)

    def _range(self, address: int, properties: bytes, access: bytes, count: int) -> _native.Range:
        """The interposer has it, so that it can go on growing without us."""
        parts = (properties, len(properties), access, len(access), count)
        self.driver.invoke("hostcall_adopt_range", self.id, address, *parts)

        def back(at: int, size: int) -> bool:
            wanted = at + size - address
            is_backed = self.driver.invoke("hostcall_extend_range", self.id, address, wanted)
            if is_backed and count == 1:  # memory of the host has two who may access it
                self.hold(size)
            return bool(is_backed)

        return _native.backed_by(address, back)
