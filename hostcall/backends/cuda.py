"""The CUDA backend. Importing it loads CuPy and the driver's bindings."""

from __future__ import annotations

import ctypes
import struct
import time
import weakref
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import cupy
import msgspec
import numpy
from cuda.bindings import driver
from numpy.typing import NDArray

from hostcall import _native
from hostcall.arguments import ArgumentTable
from hostcall.backends import nvrtc
from hostcall.backends.device import Code, Device, DeviceFault, Dimensions
from hostcall.backends.program import Entry, Source
from hostcall.backends.worker import Worker
from hostcall.errors import HostcallError
from hostcall.instrument.redirect import SITES_GLOBAL
from hostcall.wire.notes import Site

_CLOCK = Source(
    """extern "C" __global__ void read_clock(unsigned long long* out) {
      asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(*out));
    }""",
    "hostcall_clock.cu",
)
_DEFAULT_SHARED_BYTES = 48 << 10
_STICKY = {
    f"CUDA_ERROR_{name}"
    for name in (
        *("ASSERT", "ILLEGAL_ADDRESS", "ILLEGAL_INSTRUCTION", "MISALIGNED_ADDRESS", "INVALID_PC"),
        *("INVALID_ADDRESS_SPACE", "HARDWARE_STACK_ERROR", "LAUNCH_FAILED", "LAUNCH_TIMEOUT"),
        *("ECC_UNCORRECTABLE", "TENSOR_MEMORY_LEAK", "CONTAINED"),
    )
}


def _call(function: Any, *arguments: object) -> Any:
    status, *results = function(*arguments)
    if status:
        if status.name in _STICKY:
            raise DeviceFault(status.name, assertion=status.name == "CUDA_ERROR_ASSERT")
        raise HostcallError(f"{function.__name__} failed with {status.name}")
    return results[0] if len(results) == 1 else results


def require() -> None:
    """Raises unless everything that this backend needs is there."""
    if (capability := int(cupy.cuda.Device().compute_capability)) < 70:
        raise HostcallError(f"the GPU is sm_{capability}, and the runtime needs sm_70 or later")
    nvrtc.require_compilers()


def current_index() -> int:
    return int(cupy.cuda.runtime.getDevice())


def device_count() -> int:
    return int(cupy.cuda.runtime.getDeviceCount())


class CudaCode(Code):
    def __init__(self, device: CudaDevice, binary: nvrtc.Binary) -> None:
        self._device = device
        self._module = _call(driver.cuModuleLoadData, binary.cubin)
        self.entries, self.lowered = binary.entries, binary.lowered
        # All at once: loading one at its first launch would wait for the kernels that are running.
        self._functions = {
            entry.symbol: _call(driver.cuModuleGetFunction, self._module, entry.symbol.encode())
            for entry in self.entries
        }
        table = self.find_global(SITES_GLOBAL)
        self.sites = msgspec.msgpack.decode(device.read(*table), type=list[Site]) if table else []

    def find_global(self, name: str) -> tuple[int, int] | None:
        status, address, size = driver.cuModuleGetGlobal(self._module, name.encode())
        return None if status else (int(address), size)

    def pointer_to(self, address: int, size: int) -> Any:
        memory = cupy.cuda.UnownedMemory(address, size, self, self._device.index)
        return cupy.cuda.MemoryPointer(memory, 0)

    def launch(
        self,
        entry: Entry,
        shape: tuple[Dimensions, Dimensions],
        arguments: Sequence[bytes],
        shared_mem: int,
        stream: object,
        owners: object,
    ) -> None:
        function, table = self._functions[entry.symbol], ArgumentTable(arguments)
        try:
            if shared_mem > _DEFAULT_SHARED_BYTES:
                opt_in = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
                _call(driver.cuFuncSetAttribute, function, opt_in, shared_mem)
            where = (*shape[0], *shape[1], shared_mem, _stream_handle(stream))
            _call(driver.cuLaunchKernel, function, *where, table.address, 0)
        except HostcallError as error:
            most = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK
            raise ValueError(
                f"{error}, for block {shape[1]} and shared_mem={shared_mem}; the kernel takes "
                f"up to {_call(driver.cuFuncGetAttribute, most, function)} threads a block"
            ) from None


class CudaDevice(Device):
    backend = "cuda"
    xp = cupy
    readable_after_fault = False

    def __init__(self, index: int) -> None:
        super().__init__()
        self.index = index
        self._shared: dict[int, tuple[int, Callable[[], object]]] = {}  # by address
        self._waiter = Worker("hostcall-cuda")
        self._architecture = cupy.cuda.Device(index).compute_capability
        # CuPy and torch use the primary context too. This reference keeps it for good.
        self._primary = _call(driver.cuDevicePrimaryCtxRetain, _call(driver.cuDeviceGet, index))
        with self.current():
            # Our copies must not wait for the user's kernels.
            self._stream = _call(
                driver.cuStreamCreate, driver.CUstream_flags.CU_STREAM_NON_BLOCKING
            )
            self._clock = int(_call(driver.cuMemAllocHost, 8))
            self.context = self.zeros(_native.CONTEXT_BYTES)

    def current(self) -> AbstractContextManager[object]:
        return _Current(self.index, self._primary)

    def prepare(self, heap_limit: int | None) -> None:
        self.wait(None)
        limit = driver.CUlimit.CU_LIMIT_MALLOC_HEAP_SIZE
        with self.current():
            # Only now, since freeing waits for the device, and a kernel may be waiting for a call.
            for address, (_, memory) in list(self._shared.items()):
                if memory() is None:
                    del self._shared[address]
                    _call(driver.cuMemFreeHost, address)
            if heap_limit is None or heap_limit == _call(driver.cuCtxGetLimit, limit):
                return
            try:
                _call(driver.cuCtxSetLimit, limit, heap_limit)
            except HostcallError as error:
                raise HostcallError(
                    f"cannot give CUDA's heap {heap_limit:,} bytes ({error}): it must fit the "
                    "card, and its size is fixed once a kernel that calls malloc has run"
                ) from None

    def wait(self, timeout: float | None) -> None:
        # On another thread, since the driver's wait takes neither a timeout nor Ctrl-C.
        self._waiter.call(self._synchronize, timeout)

    def _synchronize(self) -> None:
        _call(driver.cuCtxSetCurrent, self._primary)
        _call(driver.cuCtxSynchronize)

    def clock_offset(self) -> int:
        code, samples = self.load(_CLOCK), []
        out = [self._clock.to_bytes(8, "little")]
        with self.current():
            for _ in range(5):
                before = time.time_ns()
                code.launch(code.entries[0], ((1, 1, 1),) * 2, out, 0, int(self._stream), None)
                _call(driver.cuStreamSynchronize, self._stream)
                after = time.time_ns()
                clock = ctypes.c_uint64.from_address(self._clock).value
                samples.append((after - before, after - clock))
        return min(samples)[1]

    def read(self, address: int, size: int) -> bytes:
        data = numpy.empty(size, numpy.uint8)
        with self.current():
            _call(driver.cuMemcpyDtoHAsync, data.ctypes.data, address, size, self._stream)
            _call(driver.cuStreamSynchronize, self._stream)
        return data.tobytes()

    def write(self, address: int, data: bytes) -> None:
        source = numpy.frombuffer(data, numpy.uint8)
        with self.current():
            _call(driver.cuMemcpyHtoDAsync, address, source.ctypes.data, len(data), self._stream)
            _call(driver.cuStreamSynchronize, self._stream)

    def zeros(self, size: int) -> int:
        address = int(_call(driver.cuMemAlloc, size))
        _call(driver.cuMemsetD8Async, address, 0, size, self._stream)
        _call(driver.cuStreamSynchronize, self._stream)
        return address

    def shared_memory(self, size: int) -> NDArray[numpy.uint8]:
        with self.current():
            address = int(_call(driver.cuMemHostAlloc, size, driver.CU_MEMHOSTALLOC_DEVICEMAP))
        ctypes.memset(address, 0, size)
        memory = (ctypes.c_uint8 * size).from_address(address)
        self._shared[address] = (size, weakref.ref(memory))
        return numpy.ctypeslib.as_array(memory)

    def reserve(self, size: int, on_host: bool) -> _native.Range:
        kinds = driver.CUmemLocationType
        places = [(kinds.CU_MEM_LOCATION_TYPE_DEVICE, self.index)]
        if on_host:
            nearest = driver.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_HOST_NUMA_ID
            node = max(_call(driver.cuDeviceGetAttribute, nearest, self.index), 0)
            places.insert(0, (kinds.CU_MEM_LOCATION_TYPE_HOST_NUMA, node))
        # CUmemAllocationProp and CUmemAccessDesc
        pinned = driver.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        properties = struct.pack("4i16x", pinned, 0, *places[0])
        writable = driver.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
        access = b"".join(struct.pack("3i", *place, writable) for place in places)
        address = int(_call(driver.cuMemAddressReserve, size, _native.GROUP_BYTES, 0, 0))
        return _native.adopt_from_cuda(int(self._primary), address, properties, access, len(places))

    def memory_bytes(self, on_host: bool) -> int:
        if on_host:
            return super().memory_bytes(on_host)
        return int(_call(driver.cuDeviceTotalMem, self.index))

    def address_of(self, array: Any) -> int | None:
        if isinstance(array, cupy.ndarray):
            return int(array.data.ptr)
        if isinstance(array, cupy.cuda.MemoryPointer):
            return int(array.ptr)
        if hasattr(array, "data_ptr"):
            if not (array.is_cuda or array.is_pinned()):
                raise TypeError("it is a tensor in host memory: move it with .cuda()")
            return int(array.data_ptr())
        if isinstance(array, numpy.ndarray):
            at = int(array.ctypes.data)
            if any(0 <= at - start < size for start, (size, _) in self._shared.items()):
                return at
            raise TypeError("it is a numpy array in host memory: make it with job.xp or job.shared")
        interface = getattr(array, "__cuda_array_interface__", None)
        return int(interface["data"][0]) if interface else None

    def _key(self, source: Source) -> str:
        return nvrtc.key(source, self._architecture)

    def _load(self, source: Source, key: str) -> Code:
        return CudaCode(self, nvrtc.load(source, self._architecture, key))

    def _pin(self, segment: _native.Segment) -> int:
        flags = driver.CU_MEMHOSTREGISTER_DEVICEMAP
        _call(driver.cuMemHostRegister, segment.address, segment.size, flags)
        return int(_call(driver.cuMemHostGetDevicePointer, segment.address, 0))

    def _unpin(self, segment: _native.Segment) -> None:
        _call(driver.cuMemHostUnregister, segment.address)


class _Current:
    """The runtime's current device, which CuPy and torch use, is the driver's current context."""

    def __init__(self, index: int, context: Any) -> None:
        self._index, self._context = index, context

    def __enter__(self) -> None:
        self._before = _call(driver.cuCtxGetCurrent)
        _call(driver.cuCtxSetCurrent, self._context)

    def __exit__(self, *_: object) -> None:
        # A thread that had no context was on device 0, and staying there is the same.
        if int(self._before) or self._index:
            driver.cuCtxSetCurrent(self._before)


def _stream_handle(stream: Any) -> int:
    if stream is None:
        stream = cupy.cuda.get_current_stream()
    for attribute in ("ptr", "cuda_stream"):  # CuPy's and torch's
        if hasattr(stream, attribute):
            return int(getattr(stream, attribute))
    if isinstance(stream, int):
        return stream
    raise TypeError(f"stream must be a CuPy or torch stream, not {type(stream).__name__}")
