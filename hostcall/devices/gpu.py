"""A GPU as the driver alone shows it: the context, its memory, and modules that others loaded."""

from __future__ import annotations

import struct
import time
import weakref

import msgspec

from hostcall import _native
from hostcall.devices.device import Device, Loaded
from hostcall.devices.worker import Worker
from hostcall.driver import Driver
from hostcall.errors import HostcallError
from hostcall.instrument.sites import SITES_GLOBAL
from hostcall.wire.jobs.notes import Site

_CLOCK = b""".version 7.0
.target sm_70
.address_size 64
.visible .global .u64 reading;
.visible .entry read_clock() {
  .reg .u64 %now;
  mov.u64 %now, %globaltimer;
  st.global.u64 [reading], %now;
}
.visible .entry hostcall_stamp(.param .u64 stamp, .param .u64 number) {
  .reg .u64 %at, %wide, %now;
  .reg .u32 %check, %id, %low, %high;
  ld.param.u64 %at, [stamp];
  ld.param.u32 %check, [number];
  mov.u64 %wide, %gridid;
  cvt.u32.u64 %id, %wide;
  mov.u64 %now, %globaltimer;
  mov.b64 {%low, %high}, %now;
  st.v4.u32 [%at], {%check, %id, %low, %high};
}"""
_PAGE_BYTES, _MARGIN_BYTES = 2 << 20, 448 << 10  # the runtime context then just fits one page
_DESTROYED = (_native.CUDA_ERROR_INVALID_CONTEXT, _native.CUDA_ERROR_CONTEXT_IS_DESTROYED)

_devices: weakref.WeakSet[GpuDevice] = weakref.WeakSet()


class GpuModule(Loaded):
    """A CUmodule."""

    def __init__(self, device: GpuDevice, handle: int) -> None:
        self._device = device
        self.handle = handle
        table = self.find_global(SITES_GLOBAL)
        self.sites = _read_sites(device, *table) if table else []

    def function(self, name: str) -> int:
        return self._device.driver.get("cuModuleGetFunction", self.handle, name.encode())

    def find_global(self, name: str) -> tuple[int, int] | None:
        address = bytearray(8)
        size = bytearray(8)
        if self._device.driver.status(
            "cuModuleGetGlobal_v2", address, size, self.handle, name.encode()
        ):
            return None
        return int.from_bytes(address, "little"), int.from_bytes(size, "little")


class Unit(Loaded):
    """A part of a module that has a runtime of its own, by its anchor: see instrument/splice.py."""

    def __init__(self, device: GpuDevice, anchor: int) -> None:
        context, table, size = struct.unpack("8x3Q", device.read(anchor, 32))
        self._globals = {"__hostcall_first_site": (anchor, 4), "__hostcall_context": (context, 8)}
        self.sites = _read_sites(device, table, size) if size else []

    def find_global(self, name: str) -> tuple[int, int] | None:
        return self._globals.get(name) if self.sites else None


def _read_sites(device: GpuDevice, address: int, size: int) -> list[Site]:
    return msgspec.msgpack.decode(device.read(address, size), type=list[Site])


class GpuDevice(Device):
    """A context, in this process or in the one that `driver` reaches. By default the primary."""

    backend = "cuda"
    readable_after_fault = False

    def __init__(self, driver: Driver, index: int, context: int = 0) -> None:
        super().__init__()
        self.driver = driver
        self.index = index
        self._waiter = Worker("hostcall-cuda")
        _devices.add(self)
        self._has_had_a_job = False
        self._ranges: list[tuple[_native.Range, int]] = []  # of its heaps, with their sizes
        # Every framework uses the primary context too. This reference keeps it for good.
        self.cuda_context = context or driver.get("cuDevicePrimaryCtxRetain", index)
        self._context_id = bytearray(8)
        driver.call("cuCtxGetId", self.cuda_context, self._context_id)
        with self.current():
            # Our copies must not wait for the user's kernels.
            self.stream = driver.get("cuStreamCreate", _native.CU_STREAM_NON_BLOCKING)
            self.runtime_context = self.zeros(_native.CONTEXT_BYTES)
            self._clock = GpuModule(self, driver.get("cuModuleLoadData", _CLOCK))

    def prepare(self, heap_limit: int | None) -> None:
        # Before the first job, no kernel that runs can have our context.
        if self._has_had_a_job:
            self.wait(None)
        self._has_had_a_job = True
        with self.current():
            setting = _native.CU_LIMIT_MALLOC_HEAP_SIZE
            if heap_limit in (None, self.driver.get("cuCtxGetLimit", setting)):
                return
            try:
                self.driver.call("cuCtxSetLimit", setting, heap_limit or 0)
            except HostcallError as error:
                raise HostcallError(
                    f"cannot give CUDA's heap {heap_limit:,} bytes ({error}): it must fit the "
                    "card, and its size is fixed once a kernel that calls malloc has run"
                ) from None

    def wait(self, timeout: float | None) -> None:
        # On another thread, since the driver's wait takes neither a timeout nor Ctrl-C.
        self._waiter.call(self._synchronize, timeout)

    def suspects(self) -> set[str]:
        """A fault ends every context of a process."""
        others = (each.launched for each in [*_devices] if not each.lost_by)
        return self.launched.union(*others)

    def _synchronize(self) -> None:
        self.driver.call("cuCtxSetCurrent", self.cuda_context)
        self.driver.call("cuCtxSynchronize")

    def clock_offset(self) -> int:
        samples = []
        with self.current():
            kernel = self._clock.function("read_clock")
            reading = self._clock.find_global("reading")
            assert reading is not None
            for _ in range(5):
                before = time.time_ns()
                self.run(kernel)
                after = time.time_ns()
                clock = int.from_bytes(self.read(*reading), "little")
                samples.append((after - before, after - clock))
        return min(samples)[1]

    def stamp_kernel(self) -> int:
        """See wire/layouts/launch_numbers.py."""
        return self._clock.function("hostcall_stamp")

    def run(self, kernel: int) -> None:
        """Runs one thread of a kernel of ours that has no arguments, and waits for it."""
        self.driver.call("cuLaunchKernel", kernel, *(1,) * 6, 0, self.stream, 0, 0)
        self.driver.call("cuStreamSynchronize", self.stream)

    def read(self, address: int, size: int) -> bytes:
        data = bytearray(size)
        self._on_stream("cuMemcpyDtoHAsync_v2", data, address, size)
        return bytes(data)

    def write(self, address: int, data: bytes) -> None:
        self._on_stream("cuMemcpyHtoDAsync_v2", address, data, len(data))

    def zeros(self, size: int) -> int:
        """In pages of its own and between margins, where the program's short overruns miss it.
        The driver would put a small block right after one of the program's."""
        padded = size + 2 * _MARGIN_BYTES
        address = self._allocate(padded + -padded % _PAGE_BYTES) + _MARGIN_BYTES
        self._on_stream("cuMemsetD8Async", address, 0, size)
        return address

    def _allocate(self, size: int) -> int:
        return self.driver.get("cuMemAlloc_v2", size)

    def _on_stream(self, name: str, *arguments: int | bytes | bytearray) -> None:
        with self.current():
            self.driver.call(name, *arguments, self.stream)
            self.driver.call("cuStreamSynchronize", self.stream)

    def reserve(self, size: int, on_host: bool) -> _native.Range:
        places = [(_native.CU_MEM_LOCATION_TYPE_DEVICE, self.index)]
        if on_host:
            attribute = _native.CU_DEVICE_ATTRIBUTE_HOST_NUMA_ID
            node = self.driver.get("cuDeviceGetAttribute", attribute, self.index)
            places.insert(0, (_native.CU_MEM_LOCATION_TYPE_HOST_NUMA, node if node < 2**31 else 0))
        properties = _native.allocation_properties(*places[0])
        access = b"".join(_native.access_descriptor(*place) for place in places)
        address = self.driver.get("cuMemAddressReserve", size, _native.GROUP_BYTES, 0, 0)
        reserved = self._range(address, properties, access, len(places))
        self._ranges.append((reserved, size))
        return reserved

    def was_reset(self) -> bool:
        if not self.lost_by:
            now = bytearray(8)
            status = self.driver.status("cuCtxGetId", self.cuda_context, now)
            if status in _DESTROYED or (not status and now != self._context_id):
                self.release()
        return bool(self.lost_by)

    def release(self) -> None:
        """For a context that is reset: gives back the heaps, whose memory would outlast it.

        After a fault the driver may refuse, and then there is nothing more to be done."""
        self.lost_by = "a reset"
        self._waiter.stop()
        self.heaps.stop()
        while self._ranges:
            reserved, size = self._ranges.pop()
            if reserved.backed_bytes:
                self.driver.invoke("cuMemUnmap", reserved.address, reserved.backed_bytes)
            self.driver.invoke("cuMemAddressFree", reserved.address, size)

    def _range(self, address: int, properties: bytes, access: bytes, count: int) -> _native.Range:
        return _native.adopt_from_cuda(self.cuda_context, address, properties, access, count)

    def memory_bytes(self, on_host: bool) -> int:
        if on_host:
            return super().memory_bytes(on_host)
        return self.driver.get("cuDeviceTotalMem_v2", self.index)

    def _pin(self, segment: _native.Segment, memfd: int) -> int:
        return self.register(segment.address, segment.size)

    def register(self, address: int, size: int) -> int:
        """Pins memory of the host, and returns its address on the device."""
        flags = _native.CU_MEMHOSTREGISTER_DEVICEMAP
        self.driver.call("cuMemHostRegister_v2", address, size, flags)
        return self.driver.get("cuMemHostGetDevicePointer_v2", address, 0)

    def _unpin(self, segment: _native.Segment) -> None:
        self.driver.call("cuMemHostUnregister", segment.address)
