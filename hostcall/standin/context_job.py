"""The companion's job for one context of the program."""

from __future__ import annotations

import functools
import os
from typing import TYPE_CHECKING

from hostcall import _native
from hostcall.core.job import JobCore
from hostcall.devices.gpu import GpuModule, Unit
from hostcall.errors import HostcallError
from hostcall.faults import Fault
from hostcall.instrument import gates
from hostcall.instrument.sites import REQUESTS_GLOBAL
from hostcall.options import Options
from hostcall.standin.finished import FinishedKernels
from hostcall.standin.images import Images
from hostcall.standin.native_frames import NativeFrames
from hostcall.standin.remote_device import RemoteDevice
from hostcall.standin.remote_driver import RemoteDriver
from hostcall.wire import attach, books, launch_log, runs

if TYPE_CHECKING:
    from hostcall.standin.dumping import Dumping

_UNKNOWN_ACTIVITY = 2**64 - 1
_OLD_DAEMON = "launches and cudaMalloc, which this daemon cannot keep: upgrade it"


class ContextJob:
    """Its kernels, whether finished or recompiled, its launch log and its books."""

    def __init__(self, device: RemoteDevice, options: Options, pid: int, images: Images) -> None:
        self.device = device
        self.core = JobCore.for_program(device, options, pid)
        self.for_launching = (0, 0, 0, 0)  # as Process::open in native/process.cpp takes them
        self.books = 0  # their address there
        self.undumped = (0, 0)  # the driver's status for a fault, and what it is with no dump
        self._images = images
        self._finished: FinishedKernels | None = None
        self._frames = NativeFrames(self.core.link.notes)
        self._descriptors: list[int] = []

    @property
    def driver(self) -> RemoteDriver:
        return self.device.remote

    @property
    def activity(self) -> int:
        seen = self.core.collector.activity
        return _UNKNOWN_ACTIVITY if seen is None else seen

    def begin_books(self) -> None:
        descriptor, self.books = self._share("hostcall-books", books.BYTES)
        self._frames.follow_books(descriptor)
        self.device.on_holding = functools.partial(books.set_own_bytes, descriptor)
        self.device.hold(0)
        if not self.core.link.show_books(descriptor):
            runs.report(runs.Skipped(_OLD_DAEMON))

    def begin_launch_log(self, dumping: Dumping | None) -> None:
        descriptor, address = self._share("hostcall-launches", launch_log.BYTES)
        self.for_launching = (address, 0, 0, self.device.stream)
        self._frames.follow_log(descriptor)
        self.core.collector.examine = functools.partial(self._examine, dumping)
        on_stop = functools.partial(self._stop, dumping) if dumping else None
        if not self.core.link.show_launch_log(descriptor, on_stop):
            runs.report(runs.Skipped(_OLD_DAEMON))
        on_device = self.device.register(address, launch_log.DEVICE_BYTES)
        self.for_launching = (address, on_device, self.device.stamp_kernel(), self.device.stream)

    def name_frames(self) -> None:
        self._frames.catch_up()

    def outlive_program(self) -> None:
        """The program has died, or has let go of us."""
        self._frames.stop()
        self.core.link.send_last_notes()

    def finished_kernels(self) -> FinishedKernels:
        if self._finished is None:
            self._finished = FinishedKernels(self.core, self.device, self._images.gated)
        return self._finished

    def connect_kernel(self, handle: int, symbol: bytes) -> bool:
        """Before its first launch. Its module has gates, or has been through the pass. Returns
        whether it may print, allocate or free."""
        module = GpuModule(self.device, handle)
        if variable := module.find_global(gates.VARIABLE):
            writes_records = self.finished_kernels().connect(variable[0], symbol)
            if state := writes_records and module.find_global(REQUESTS_GLOBAL):
                self.finished_kernels().serve_requests(state[0])
            return writes_records
        if found := module.find_global("__hostcall_context"):
            connected_to = int.from_bytes(self.device.read(*found), "little")
            if connected_to != self.device.runtime_context:
                self.core.adopt("PTX", module)
        return True

    def connect_module(self, framework: str, handle: int) -> None:
        self.core.adopt(framework, GpuModule(self.device, handle))

    def connect_unit(self, framework: str, anchor: int, layout: int) -> None:
        if not anchor:
            raise HostcallError("`hostcall nvcc` said why as it built it")
        if layout != _native.LAYOUT_VERSION:
            raise HostcallError("another version of hostcall built it: build it again")
        self.core.adopt(framework, Unit(self.device, anchor))

    def use_cudas_heap(self, why: str) -> None:
        """For new blocks, since some kernel's free would not know hostcall's."""
        self.device.heaps.yield_to_cuda(
            lambda: runs.report(
                runs.Skipped(f"hostcall's heap, since {why}: new blocks come from CUDA's")
            )
        )

    def close(self, context_remains: bool, context_is_gone: bool) -> None:
        self._frames.stop()
        if context_is_gone:
            self.core.close_after_reset()
        else:
            self._report_heap()
            self.core.close_with_remarks()
        if not context_remains:
            self.device.release()
            if self.for_launching[1] and not context_is_gone:
                self.driver.invoke("cuMemHostUnregister", self.for_launching[0])
        self.device.on_holding = None
        while self._descriptors:
            os.close(self._descriptors.pop())

    def _share(self, name: str, size: int) -> tuple[int, int]:
        """Memory for the stand-in to write: its descriptor here, and its address there."""
        self._descriptors.append(descriptor := os.memfd_create(name))
        os.ftruncate(descriptor, size)
        return descriptor, self.driver.map(descriptor, size)

    def _examine(self, dumping: Dumping | None, fault: Fault) -> Fault:
        self._frames.catch_up()
        if not dumping:
            return fault
        note, status = dumping.examine(fault.status)
        self.core.link.notes.write(note)
        self.undumped = (fault.status, status)
        return self.driver.fault(status)

    def _stop(self, dumping: Dumping, request: attach.Stop) -> None:
        if not request.end:
            self._frames.catch_up()
        dumping.stop(self.core.link, request.end)

    def _report_heap(self) -> None:
        limit = bytearray(8)
        setting = _native.CU_LIMIT_MALLOC_HEAP_SIZE
        if self.device.heaps.in_use and not self.driver.status("cuCtxGetLimit", limit, setting):
            runs.report(runs.CudaHeap(self.core.id, int.from_bytes(limit, "little")))
