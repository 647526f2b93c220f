"""The CUDA backend: compiling for a GPU of this process, and launching on it."""

from __future__ import annotations

import contextlib
import ctypes
import importlib
import sys
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from types import ModuleType
from typing import Any

import numpy
from numpy.typing import NDArray

from hostcall import _native
from hostcall.compile import cache, cubins, linker
from hostcall.compile.program import Source
from hostcall.devices.arguments import ArgumentTable
from hostcall.devices.device import Code, Launch, LocalDevice
from hostcall.devices.gpu import GpuDevice, GpuModule
from hostcall.driver import LOCAL as driver
from hostcall.driver import PROGRAMS, RELAXED_CAPTURE
from hostcall.errors import HostcallError

_DEFAULT_SHARED_BYTES = 48 << 10


def require() -> None:
    """Raises unless everything that this backend needs is there."""
    driver.call("cuInit", 0)
    if int(found := architecture(current_index())) < 70:
        raise HostcallError(f"the GPU is sm_{found}, and the runtime needs sm_70 or later")
    linker.require_compilers()


def architecture(index: int) -> str:
    return str(driver.architecture(index))


def card_name(index: int) -> str:
    name = bytearray(256)
    driver.call("cuDeviceGetName", name, len(name), index)
    return name.partition(b"\0")[0].decode()


def current_index() -> int:
    """The runtime's current device, which CuPy and torch use, is the driver's current context."""
    return driver.get("cuCtxGetDevice") if driver.get("cuCtxGetCurrent") else 0


class CudaCode(GpuModule, Code):
    """A module that `Job.compile` has loaded on a GPU."""

    _device: CudaDevice

    def __init__(self, device: CudaDevice, binary: cubins.Binary) -> None:
        super().__init__(device, driver.get("cuModuleLoadData", binary.cubin))
        self.entries = binary.entries
        self.lowered = binary.lowered
        # All at once: loading one at its first launch would wait for the kernels that are running.
        self._functions = {entry.symbol: self.function(entry.symbol) for entry in self.entries}

    def pointer_to(self, address: int, size: int) -> Any:
        cuda = self._device.xp.cuda
        return cuda.MemoryPointer(cuda.UnownedMemory(address, size, self, self._device.index), 0)

    def launch(self, launch: Launch) -> None:
        symbol, grid, block, arguments, shared_mem, stream, _ = launch
        function = self._functions[symbol]
        table = ArgumentTable(arguments)
        try:
            if shared_mem > _DEFAULT_SHARED_BYTES:
                attribute = _native.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
                driver.call("cuFuncSetAttribute", function, attribute, shared_mem)
            where = (*grid, *block, shared_mem, _stream_handle(stream))
            PROGRAMS.call("cuLaunchKernel", function, *where, table.address, 0)
        except HostcallError as error:
            attribute = _native.CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK
            most = driver.get("cuFuncGetAttribute", attribute, function)
            raise ValueError(
                f"{error}, for block {block} and shared_mem={shared_mem}; the kernel takes "
                f"up to {most} threads a block"
            ) from None


class CudaDevice(GpuDevice, LocalDevice):
    """A GPU that this process compiles for and launches on."""

    def __init__(self, index: int) -> None:
        super().__init__(driver, index)
        self.architecture = architecture(index)
        self._shared: dict[int, tuple[int, Callable[[], object]]] = {}  # by address

    @property
    def xp(self) -> ModuleType:
        try:
            return importlib.import_module("cupy")
        except ModuleNotFoundError:
            raise HostcallError(
                "that needs CuPy: install hostcall's cuda12 or cuda13 extra"
            ) from None

    def current(self) -> AbstractContextManager[object]:
        return _Current(self.index, self.cuda_context)

    def prepare(self, heap_limit: int | None) -> None:
        super().prepare(heap_limit)
        # Only now, since freeing waits for the device, and a kernel may be waiting for a call.
        for address, (_, memory) in list(self._shared.items()):
            if memory() is None:
                del self._shared[address]
                with self.current():
                    driver.call("cuMemFreeHost", address)

    def shared_memory(self, size: int) -> NDArray[numpy.uint8]:
        with self.current():
            address = driver.get("cuMemHostAlloc", size, _native.CU_MEMHOSTALLOC_DEVICEMAP)
        ctypes.memset(address, 0, size)
        memory = (ctypes.c_uint8 * size).from_address(address)
        self._shared[address] = (size, weakref.ref(memory))
        return numpy.ctypeslib.as_array(memory)

    def address_of(self, array: Any) -> int | None:
        if cupy := sys.modules.get("cupy"):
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
        return cubins.key(source, self.architecture)

    def _compile(self, source: Source, key: str) -> cache.Compiled:
        return cubins.compiled(source, self.architecture, key)

    def _load(self, compiled: cache.Compiled) -> Code:
        return CudaCode(self, cubins.decode(compiled.content))


class _Current:
    """Makes a context the calling thread's for a block."""

    def __init__(self, index: int, context: int) -> None:
        self._index = index
        self._context = context

    def __enter__(self) -> None:
        self._before = driver.get("cuCtxGetCurrent")
        if self._before != self._context:
            driver.call("cuCtxSetCurrent", self._context)

    def __exit__(self, *_: object) -> None:
        # A thread that had no context was on device 0, and staying there is the same.
        if self._before != self._context and (self._before or self._index):
            driver.invoke("cuCtxSetCurrent", self._before)


@contextlib.contextmanager
def despite_capture() -> Iterator[None]:
    """Lets this thread allocate and copy while the program captures a graph."""
    mode = bytearray(RELAXED_CAPTURE)
    driver.invoke("cuThreadExchangeStreamCaptureMode", mode)
    try:
        yield
    finally:
        driver.invoke("cuThreadExchangeStreamCaptureMode", mode)


def _stream_handle(stream: Any) -> int:
    if stream is None:
        cupy = sys.modules.get("cupy")
        stream = cupy.cuda.get_current_stream() if cupy else 0
    for attribute in ("ptr", "cuda_stream"):  # CuPy's and torch's
        if hasattr(stream, attribute):
            return int(getattr(stream, attribute))
    if isinstance(stream, int):
        return stream
    raise TypeError(f"stream must be a CuPy or torch stream, not {type(stream).__name__}")
