"""The companion's job for one context of the program."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import threading
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

from hostcall import _native
from hostcall.core.job import JobCore
from hostcall.devices.gpu import GpuModule, Unit
from hostcall.driver.faults import Fault
from hostcall.errors import HostcallError
from hostcall.instrument import trampolines
from hostcall.instrument.sites import REQUESTS_GLOBAL
from hostcall.interposer.companion import suspects
from hostcall.interposer.companion.images import Images
from hostcall.interposer.companion.native_frames import NativeFrames
from hostcall.interposer.companion.precompiled import PrecompiledKernels
from hostcall.interposer.companion.remote_device import RemoteDevice
from hostcall.interposer.companion.shared_memory import SharedMemory
from hostcall.interposer.companion.stalls.watch import StallWatch, WatchedJob
from hostcall.wire.jobs import attach, notes, runs, stall_file
from hostcall.wire.jobs.options import Options
from hostcall.wire.layouts import allocation_table, launch_log

if TYPE_CHECKING:
    from hostcall.interposer.companion.dumping import Dumping
    from hostcall.interposer.companion.fault_details import FaultDetails
    from hostcall.interposer.companion.shortage import Neighbours

_CROWDED_SECONDS = 1.0
_UNKNOWN_ACTIVITY = 2**64 - 1


class ContextJob:
    """Its kernels, whether precompiled or recompiled, its launch log and its allocation table."""

    def __init__(
        self,
        device: RemoteDevice,
        options: Options,
        images: Images,
        dumping: Dumping | None,
        memory: int | None,
    ) -> None:
        self.device = device
        self.driver = device.driver
        self.core = JobCore.for_program(device, options, memory)
        self.context = device.cuda_context
        # Each is a part of an answer. The first has addresses and handles in the program.
        self.for_interposer: dict[str, int] = {}
        self.statuses: dict[str, int] = {}
        self.uses_cudas_heap = False
        self.frames = NativeFrames(self.core.link.notes, device.pid)
        self._images = images
        self._dumping = dumping
        self._precompiled: PrecompiledKernels | None = None
        self._memory = SharedMemory(self.driver)
        self._suspect: suspects.Suspect | None = None  # once its launches are recorded
        self._table: int | None = None
        self._units: set[tuple[int, int]] = set()  # anchors, with the version that they came in
        self._image_notes_sent = 0
        self._sending = threading.Lock()
        self._details: FaultDetails | None = None
        self._neighbours: Neighbours | None = None
        self._end_stalls: Callable[[], None] = lambda: None

    @property
    def activity(self) -> int:
        seen = self.core.collector.activity[_native.FAILURE_RING]
        return _UNKNOWN_ACTIVITY if seen is None else seen

    def begin_allocations(self) -> None:
        descriptor, address = self._memory.create_mapped(
            "hostcall-allocations", allocation_table.BYTES
        )
        self._table, self.for_interposer["table"] = descriptor, address
        self.frames.follow(functools.partial(allocation_table.new_stacks, descriptor))
        self.device.on_holding = functools.partial(allocation_table.set_own_bytes, descriptor)
        self.device.hold(0)
        self.core.link.share(attach.Share("allocations"), descriptor)

    def look_at_card(self) -> None:
        """If an allocation has found that full."""
        if self._table is not None and allocation_table.failure_of(self._table).time:
            from hostcall.interposer.companion.shortage import Neighbours

            who = self.driver, self.device.index, self.device.pid
            self._neighbours = self._neighbours or Neighbours(*who, self.core.link.notes.write)
            self._neighbours.look()

    def begin_launch_log(self) -> None:
        descriptor, address = self._memory.create_mapped("hostcall-launches", launch_log.BYTES)
        self._suspect = suspects.Suspect(
            self.core, self.device, self.frames, descriptor, self._table
        )
        suspects.add(self._suspect)
        self.for_interposer.update(log=address, own_stream=self.device.stream)
        self.frames.follow(functools.partial(launch_log.new_stacks, descriptor))
        self.core.collector.examine = functools.partial(self._examine, self._suspect)
        if self._dumping:
            self._dumping.contexts.append(self.context)
            self.core.link.on_stop = functools.partial(self._stop, self._dumping)
        self.core.link.share(attach.Share("launches", stoppable=bool(self._dumping)), descriptor)
        on_device = self.device.register(address, launch_log.DEVICE_BYTES)
        self.for_interposer.update(log_on_device=on_device, stamp_kernel=self.device.stamp_kernel())

    def begin_stalls(self, watch: StallWatch) -> None:
        assert self._suspect
        descriptor = self._memory.create("hostcall-stalls", stall_file.BYTES)
        watch.add(watched := WatchedJob(self._suspect.log, descriptor, self.frames))
        self._end_stalls = functools.partial(watch.remove, watched)
        self.core.link.share(attach.Share("stalls"), descriptor)

    def _stop_following(self) -> None:
        with contextlib.suppress(Exception):  # the job must end all the same
            self._end_stalls()
            if self._neighbours:
                self._neighbours.finish()
        self.frames.stop()

    def begin_launching(self) -> None:
        if self._suspect:
            self.core.link.notes.write(notes.Watched(all_code=True))
        if self._images.patched:
            self.precompiled_kernels()

    def note_images(self) -> None:
        """Tells the daemon what is new of the images that the program has loaded."""
        with self._sending:
            for note in () if self.core.closed else self._images.notes[self._image_notes_sent :]:
                self._image_notes_sent += 1
                self.core.link.notes.write(note)

    def outlive_program(self) -> None:
        """The program has died, or has let go of us."""
        self._stop_following()
        if self._suspect and self._dumping and not self._dumping.was_asked_to_stop:
            suspects.note_cut_dump(self._suspect)
        self.core.link.outlive_program()

    def precompiled_kernels(self) -> PrecompiledKernels:
        if self._precompiled is None:
            self._precompiled = PrecompiledKernels(self.core, self.device, self._images.patched)
        return self._precompiled

    def connect_kernel(self, handle: int, symbol: bytes) -> bool:
        """Before its first launch. Its module has trampolines, or has been through the pass.
        Returns whether it may print, allocate or free."""
        module = GpuModule(self.device, handle)
        if variable := module.find_global(trampolines.VARIABLE):
            writes_records = self.precompiled_kernels().connect(variable[0], symbol)
            if state := writes_records and module.find_global(REQUESTS_GLOBAL):
                self.precompiled_kernels().serve_requests(state[0])
            return writes_records
        if found := module.find_global("__hostcall_context"):
            connected_to = int.from_bytes(self.device.read(*found), "little")
            if connected_to != self.device.runtime_context:
                self.core.adopt("PTX", module)
        return True

    def connect_module(self, framework: str, handle: int) -> None:
        self.core.adopt(framework, GpuModule(self.device, handle))

    def connect_unit(self, framework: str, anchor: int, layout: int, version: int) -> None:
        """Two threads can ask for the same unit, and then have the same `version`, if any."""
        if version and (anchor, version) in self._units:
            return
        self._units.add((anchor, version))
        if not anchor:
            raise HostcallError("`hostcall nvcc` said why as it built it")
        if layout != _native.LAYOUT_VERSION:
            raise HostcallError("another version of hostcall built it: build it again")
        self.core.adopt(framework, Unit(self.device, anchor))

    def use_cudas_heap(self, why: str) -> None:
        """For new blocks, since some kernel's free would not know hostcall's."""
        self.uses_cudas_heap = True
        self.device.heaps.yield_to_cuda(
            lambda: runs.report(
                runs.Skipped(f"hostcall's heap, since {why}: new blocks come from CUDA's")
            )
        )

    def close_at_exit(self, since: float) -> None:
        self._await_second_look()
        self._stop_following()
        self._report_heap()
        # With no launch to wait for, the answer is slow only on a crowded host.
        is_busy = not self._suspect or self._suspect.launches().is_unfinished
        self.core.close_at_exit(since if is_busy else time.monotonic() + _CROWDED_SECONDS)
        self._let_go()

    def close_with_context(self, has_gone: bool) -> None:
        self._await_second_look()
        self._stop_following()
        if has_gone:
            self.core.close_after_reset()
        else:
            self._report_heap()
            self.core.close_with_remarks()
        self._let_go()
        self.device.release()
        if "log_on_device" in self.for_interposer and not has_gone:
            self.driver.invoke("cuMemHostUnregister", self.for_interposer["log"])

    def _let_go(self) -> None:
        if self._suspect:
            suspects.remove(self._suspect)
        self.device.on_holding = None
        self._memory.close()

    def _examine(self, suspect: suspects.Suspect, fault: Fault) -> Fault:
        self.frames.catch_up()
        blame = suspects.blame_of(suspect, fault.status, self._dumping)
        for other in blame.others:
            other.frames.catch_up()
        if blame.dumped:
            self.core.link.notes.write(blame.dumped)
        self.statuses = {"fault": fault.status, "fault_without_dump": blame.status}
        fault = self.driver.fault(blame.status)
        if blame.reports and not self.core.collector.faulted:
            from hostcall.interposer.companion.fault_details import FaultDetails

            self._details = self._details or FaultDetails(suspect, self._images)
            self._details.inquire(fault.cause, is_alone=not blame.others)
        return dataclasses.replace(
            fault,
            is_anothers=not blame.reports,
            other_jobs=tuple(other.core.id for other in blame.others),
        )

    def _await_second_look(self) -> None:
        if self._details:
            self._details.await_second_look()

    def _stop(self, dumping: Dumping, request: attach.Stop) -> None:
        if request.end:
            dumping.may_end.set()
        else:
            self.frames.catch_up()
            arguments = (self.core.link, self.context)
            threading.Thread(target=dumping.stop, args=arguments, daemon=True).start()

    def _report_heap(self) -> None:
        limit = bytearray(8)
        setting = _native.CU_LIMIT_MALLOC_HEAP_SIZE
        if self.device.heaps.in_use and not self.driver.status("cuCtxGetLimit", limit, setting):
            runs.report(runs.CudaHeap(self.core.id, int.from_bytes(limit, "little")))
