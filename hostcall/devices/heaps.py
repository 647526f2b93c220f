"""A device's own heaps. Each is set up when a module that allocates first needs it, and is kept."""

from __future__ import annotations

import abc
import ctypes
import os
import struct
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from hostcall import _native
from hostcall.errors import HostcallError
from hostcall.wire.jobs import notes
from hostcall.wire.jobs.options import Options

if TYPE_CHECKING:
    from numpy.typing import DTypeLike, NDArray

KINDS = ("device", "host")  # in the order of Context::heaps


class DeviceMemory(abc.ABC):
    """The part of a device that its heaps need."""

    runtime_context: int  # the address of the Context in context.h

    @abc.abstractmethod
    def read(self, address: int, size: int) -> bytes: ...

    @abc.abstractmethod
    def write(self, address: int, data: bytes) -> None: ...

    @abc.abstractmethod
    def zeros(self, size: int) -> int:
        """The address of zeroed memory that is kept for good."""

    @abc.abstractmethod
    def reserve(self, size: int, on_host: bool) -> _native.Range:
        """Addresses for a heap, starting at a multiple of its group size."""

    def memory_bytes(self, on_host: bool) -> int:
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")

    def heap_started(self, heap: Heap) -> None:  # noqa: B027
        """Called before malloc is pointed at it."""


@dataclass
class Heap:
    """A range of addresses for blocks, and the allocator's tables for it."""

    memory: _native.HeapMemory
    base: int
    bits: int  # the address of the bits that describe the blocks
    groups: int
    tables: int  # the address of its Heap in heap/layout.h


class Heaps:
    """A device's heaps by kind, and the thread that grows the one in use."""

    def __init__(self, device: DeviceMemory) -> None:
        self._device = device
        self._heaps: dict[str, Heap] = {}
        self._agent: _native.Agent | None = None
        self._on_yielding: Callable[[], object] | None = None

    @property
    def in_use(self) -> bool:
        """Whether malloc takes its blocks from one of these."""
        return self._agent is not None and not self._on_yielding

    def yield_to_cuda(self, say_so: Callable[[], object]) -> None:
        """Has malloc use CUDA's heap for good. Blocks of these can still be freed. `say_so` is
        called once a module allocates."""
        if self.in_use:
            self._device.write(self._device.runtime_context + _native.CHOSEN_HEAP_OFFSET, bytes(8))
            say_so()
        self._on_yielding = say_so

    def start(self, segment: _native.Segment, options: Options) -> None:
        """Has malloc use the chosen heap until `stop`. No kernel that allocates may be running."""
        if self._on_yielding:
            self._on_yielding()
        elif self._agent is None:
            kind = options.heap
            limit = options.heap_limit
            heap = self._heaps[kind] = self._heaps.get(kind) or self._make(kind)
            groups = -(-options.heap_reserve // _native.GROUP_BYTES)
            if heap.memory.grow(groups, groups) < groups:
                raise HostcallError(f"no memory for heap_reserve={options.heap_reserve:,} bytes")
            image = heap.memory.image(heap.tables, limit or 2**63, options.heap_guard, groups > 0)
            self._device.write(heap.tables, image)
            self._agent = _native.Agent(segment, heap.memory)
            self._device.heap_started(heap)
            tables = [self._heaps[k].tables if k in self._heaps else 0 for k in KINDS]
            pointers = struct.pack("3Q", heap.tables, *tables)
            self._device.write(self._device.runtime_context + _native.CHOSEN_HEAP_OFFSET, pointers)

    def stop(self) -> None:
        if self._agent is not None:
            self._agent.stop()
            self._agent = None

    def overruns(self, kind: str) -> Iterator[notes.Overrun]:
        """Of the blocks that are still live on an idle device."""
        heap = self._heaps.get(kind)
        for each in heap.memory.overruns(heap.tables, self._device.read) if heap else ():
            block = f"the block at {each.address:#x}"
            if each.site is None:
                site, text = notes.MAX_SITES, f"{block} was written at offset -32 to -17"
            else:
                site = each.site
                text = f"{block}, of {each.size} bytes, was written at offset {each.offset}"
            yield notes.Overrun(site, each.blocks, f"{text}, and never freed")

    def view(self, address: int, shape: int | Sequence[int], dtype: DTypeLike) -> NDArray[Any]:
        import numpy

        heap = self._heaps.get("host")
        if heap is None:
            raise ValueError('only blocks of heap="host" can be seen from the host')
        end = heap.base + heap.memory.backed_bytes
        if not heap.base <= address < end:
            raise ValueError(f"{address:#x} is not in the host heap")
        memory = (ctypes.c_char * (end - address)).from_address(address)
        try:
            return numpy.ndarray(shape, dtype, memoryview(memory))
        except TypeError as error:
            raise ValueError(f"no array of {shape} {dtype} fits at {address:#x}: {error}") from None

    def _make(self, kind: str) -> Heap:
        device = self._device
        on_host = kind == "host"
        groups = min(device.memory_bytes(on_host) // _native.GROUP_BYTES, _native.MAX_GROUPS)
        blocks = device.reserve(groups * _native.GROUP_BYTES, on_host)
        bits = device.reserve(_native.HeapMemory.bits_bytes(groups), False)
        memory = _native.HeapMemory(blocks, bits, groups)
        return Heap(memory, blocks.address, bits.address, groups, device.zeros(memory.table_bytes))
