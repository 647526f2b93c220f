"""The CPU backend: the same source and the same runtime, on CPU threads."""

from __future__ import annotations

import contextlib
import ctypes
import itertools
import mmap
import threading
import time
from pathlib import Path
from typing import Any

import msgspec
import numpy
from numpy.typing import NDArray

from hostcall import _native
from hostcall.compile import cache, cxx
from hostcall.compile.program import Entry, Parameter, Source
from hostcall.devices.arguments import ArgumentTable
from hostcall.devices.device import Code, Launch, LocalDevice
from hostcall.devices.worker import Worker
from hostcall.driver.faults import DeviceFault, Fault

MAX_SHARED_BYTES = 256 << 10
_OUTCOMES = _native.ENUMS["cpu::Outcome"]
_FAULTS = {
    _OUTCOMES["done"]: None,
    _OUTCOMES["assertion"]: Fault("assert", "an assertion failed"),
    _OUTCOMES["trap"]: Fault("trap", "a thread trapped"),
    _OUTCOMES["no_stacks"]: Fault("out_of_memory", "no memory for the threads' stacks"),
}


class _Kernel(ctypes.Structure):
    """Kernel in cpu/thread.h."""

    _fields_ = (("run", ctypes.c_void_p), ("parameters", ctypes.POINTER(ctypes.c_uint)))


class CpuCode(Code):
    """A module that was compiled to a shared library."""

    def __init__(self, device: CpuDevice, path: Path) -> None:
        self._device = device
        self._library = library = ctypes.CDLL(str(path))
        size = ctypes.c_uint.in_dll(library, "__hostcall_description_size").value
        data = bytes((ctypes.c_ubyte * size).in_dll(library, "__hostcall_description"))
        described = msgspec.msgpack.decode(data, type=cxx.Description)
        self.lowered = described.lowered
        self.sites = described.sites
        self._barriers = described.barriers
        self._variables = described.variables
        self._table = (_Kernel * len(described.symbols)).in_dll(library, "__hostcall_kernels")
        self.entries = [
            Entry(symbol, tuple(map(_parameter, itertools.takewhile(bool, kernel.parameters))))
            for symbol, kernel in zip(described.symbols, self._table, strict=True)
        ]
        self._indices = {symbol: index for index, symbol in enumerate(described.symbols)}
        self._launch = library["__hostcall_launch"]

    def find_global(self, name: str) -> tuple[int, int] | None:
        # The loader would also find the C library's variables, and cannot find a static one.
        with contextlib.suppress(KeyError, ValueError):
            size = self._variables[name]
            return ctypes.addressof(ctypes.c_char.in_dll(self._library, name)), size
        return None

    def pointer_to(self, address: int, size: int) -> Any:
        return ctypes.c_void_p(address)

    def launch(self, launch: Launch) -> None:
        if (shared_mem := launch.shared_mem) > MAX_SHARED_BYTES:
            raise ValueError(f"shared_mem is {shared_mem:,}, and a block has {MAX_SHARED_BYTES:,}")
        device = self._device
        index = self._indices[launch.symbol]
        if device.fault:
            raise DeviceFault(device.fault)
        table = ArgumentTable(launch.arguments)
        sizes = (ctypes.c_uint * 6)(*launch.grid, *launch.block)
        launch_id = next(device.launch_ids)

        def run(_keep_alive: object = launch.owners) -> None:
            if not device.fault:
                pointers = ctypes.c_void_p(table.address)
                given = (self._table, index, pointers, sizes, launch_id, self._barriers)
                device.fault = _FAULTS[self._launch(*given)]
            device.count_unfinished(-1)

        device.count_unfinished(1)
        device.stream.submit(run)


class CpuDevice(LocalDevice):
    """CPU threads as a device. It has one stream, and a fault lasts until the next attach."""

    backend = "cpu"
    index = 0
    xp = numpy
    readable_after_fault = True

    def __init__(self) -> None:
        super().__init__()
        self.fault: Fault | None = None
        self.launch_ids = itertools.count(1)
        self.stream = Worker("hostcall-cpu")
        self._memory: list[mmap.mmap] = []
        self._unfinished = 0  # kernels
        self._counting = threading.Lock()
        self.runtime_context = self.zeros(_native.CONTEXT_BYTES)

    def count_unfinished(self, change: int) -> None:
        with self._counting:
            self._unfinished += change
            if self._bound:
                self._bound[0].set_idle(not self._unfinished and not self.fault)

    def current(self) -> contextlib.AbstractContextManager[object]:
        return contextlib.nullcontext()

    def prepare(self, heap_limit: int | None) -> None:
        if heap_limit is not None:
            raise ValueError("heap_limit cannot limit the C library's allocator")
        with contextlib.suppress(DeviceFault):
            self.wait(None)
        self.fault = None

    def wait(self, timeout: float | None) -> None:
        self.stream.call(lambda: None, timeout)
        if self.fault:
            raise DeviceFault(self.fault)

    def clock_offset(self) -> int:
        return time.time_ns() - time.monotonic_ns()

    def read(self, address: int, size: int) -> bytes:
        return ctypes.string_at(address, size)

    def write(self, address: int, data: bytes) -> None:
        ctypes.memmove(address, data, len(data))

    def zeros(self, size: int) -> int:
        self._memory.append(mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE))
        return ctypes.addressof(ctypes.c_char.from_buffer(self._memory[-1]))

    def shared_memory(self, size: int) -> NDArray[numpy.uint8]:
        return numpy.frombuffer(mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE), numpy.uint8)

    def reserve(self, size: int, on_host: bool) -> _native.Range:
        return _native.reserve_on_cpu(size)

    def address_of(self, array: Any) -> int | None:
        if isinstance(array, numpy.ndarray):
            return array.ctypes.data
        if isinstance(array, ctypes.c_void_p):
            return array.value or 0
        if hasattr(array, "__cuda_array_interface__"):
            raise TypeError("it is on a GPU, and this job runs on the CPU")
        return int(array.data_ptr()) if hasattr(array, "data_ptr") else None

    def _key(self, source: Source) -> str:
        return cxx.key(source)

    def _compile(self, source: Source, key: str) -> cache.Compiled:
        return cxx.compiled(source, key)

    def _load(self, compiled: cache.Compiled) -> Code:
        return CpuCode(self, compiled.path)

    def _pin(self, segment: _native.Segment, memfd: int) -> int:
        segment.set_idle(True)
        return segment.address

    def _unpin(self, segment: _native.Segment) -> None:
        pass


def _parameter(code: int) -> Parameter:
    return Parameter(code // 4, cxx.KINDS[code % 4])
