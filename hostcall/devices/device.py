"""What the backends have in common. A device is set up once, and outlives its jobs."""

from __future__ import annotations

import abc
import contextlib
import os
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from types import MappingProxyType, ModuleType
from typing import TYPE_CHECKING, Any, NamedTuple

from hostcall import _native
from hostcall.compile import cache
from hostcall.compile.dependencies import Dependencies
from hostcall.compile.program import Entry, Source
from hostcall.devices.echo import Echo, LocalEcho
from hostcall.devices.heaps import DeviceMemory, Heaps
from hostcall.driver.faults import DeviceFault, Fault, unexplained
from hostcall.errors import HostcallError, KernelError
from hostcall.wire.jobs.notes import MAX_SITES, Site
from hostcall.wire.jobs.options import Options

if TYPE_CHECKING:
    import numpy
    from numpy.typing import NDArray

Dimensions = tuple[int, int, int]


class Launch(NamedTuple):
    """A call of a kernel, once it has been checked."""

    symbol: str
    grid: Dimensions
    block: Dimensions
    arguments: Sequence[bytes]
    shared_mem: int
    stream: object
    owners: object  # of the memory that the arguments point into


class Loaded(abc.ABC):
    """A module on a device, whoever loaded it."""

    sites: list[Site]
    first_site: int  # the id of sites[0] on its device
    lowered: Mapping[str, str] = MappingProxyType({})  # name expression to symbol

    @abc.abstractmethod
    def find_global(self, name: str) -> tuple[int, int] | None:
        """Its address on the device, and its size."""


class Code(Loaded):
    """A module of our own. It is never unloaded, since a captured graph may still launch it."""

    entries: list[Entry]

    @abc.abstractmethod
    def pointer_to(self, address: int, size: int) -> Any:
        """What `Module.get_global` returns."""

    @abc.abstractmethod
    def launch(self, launch: Launch) -> None: ...


class Device(DeviceMemory):
    """One context of a GPU, or the CPU: its runtime context, sites, heaps and current segment."""

    backend: str
    index: int
    readable_after_fault: bool
    is_remote = False  # whether it is in another process

    def __init__(self) -> None:
        self.pid = os.getpid()  # of the process that it is in
        self.sites: list[Site] = []  # of every module so far: a site's id is its index
        self.launched: set[str] = set()  # kernels, since the last synchronize
        self.lost_by: str | None = None  # "a fork" or "a reset", after which it is of no use
        self.explain: Callable[[Fault], KernelError] = unexplained  # the job's, if any
        self._first_sites: dict[tuple[Site, ...], int] = {}
        self.loaded: dict[str, Code] = {}  # by the name of its file in the cache
        self.heaps = Heaps(self)
        self._bound: tuple[_native.Segment, Options] | None = None
        self._loading = threading.Lock()

    def add_sites(self, sites: list[Site]) -> int:
        """For code that others have loaded, and may unload. Returns the id of the first."""
        with self._loading, self.current():
            first = self._number(sites)
            self._start_heap(sites)
            return first

    def _number(self, sites: list[Site]) -> int:
        table = tuple(sites)
        if table not in self._first_sites:
            limit = self._bound[0].site_limit if self._bound else MAX_SITES
            if table and len(self.sites) + len(table) > limit:
                raise HostcallError(
                    f"this process has loaded over {limit:,} call sites on one device, "
                    "which is the daemon's job_sites"
                )
            self._first_sites[table] = len(self.sites)
            self.sites += table
        return self._first_sites[table]

    def bind(self, segment: _native.Segment, memfd: int, options: Options) -> None:
        """Points the idle device at a segment, which it then owns."""
        self.unbind()
        with self._loading, self.current():
            address = self._pin(segment, memfd)
            patience = int(options.patience * 1e9)
            self._bound = (segment, options)
            drop = options.on_full == "drop"
            self.write(self.runtime_context, segment.context(address, patience, drop, options.echo))
            self._start_heap(self.sites)

    def unbind(self) -> None:
        """Empties the idle device's context, so that its kernels call CUDA's originals."""
        if self._bound is not None:
            self.heaps.stop()
            with self.current():
                self.write(self.runtime_context, bytes(_native.KEPT_OFFSET))
                self._unpin(self._bound[0])
            self._bound[0].unmap()
            self._bound = None

    def reject_new_calls(self) -> None:
        """Sends a busy device's new calls to CUDA's originals. Those under way keep the segment."""
        with contextlib.suppress(DeviceFault):
            self.write(self.runtime_context, bytes(8))

    def was_reset(self) -> bool:
        """Whether the program has destroyed the context, and with it all that we had there."""
        return False

    def start_echo(self, memfd: int, options: Options, escapes: bool) -> Echo:
        """Of the segment that it is bound to."""
        return LocalEcho(memfd, options, escapes)

    def suspects(self) -> set[str]:
        """The kernels that may be behind a fault here."""
        return self.launched

    def _start_heap(self, sites: Sequence[Site]) -> None:
        """Starts the heap if a site allocates, so that a job that only prints pays nothing."""
        if self._bound and self._bound[1].heap != "cuda" and any(site.heap for site in sites):
            self.heaps.start(*self._bound)

    @abc.abstractmethod
    def current(self) -> AbstractContextManager[object]:
        """Makes this the calling thread's device."""

    @abc.abstractmethod
    def prepare(self, heap_limit: int | None) -> None:
        """Waits for the device and readies it for a job. The limit is for CUDA's heap."""

    @abc.abstractmethod
    def wait(self, timeout: float | None) -> None:
        """Waits for all streams. Raises DeviceFault, or TimeoutError."""

    @abc.abstractmethod
    def clock_offset(self) -> int:
        """Nanoseconds to add to the device's clock to get Unix time."""

    @abc.abstractmethod
    def _pin(self, segment: _native.Segment, memfd: int) -> int:
        """Returns the segment's address on the device."""

    @abc.abstractmethod
    def _unpin(self, segment: _native.Segment) -> None: ...


class LocalDevice(Device):
    """One that this process can also compile for and launch on."""

    def __init__(self) -> None:
        super().__init__()
        self._latest: dict[str, tuple[Code, Dependencies | None]] = {}  # by the source's key

    @property
    @abc.abstractmethod
    def xp(self) -> ModuleType: ...

    def load(self, source: Source) -> Code:
        """Compiles and loads. As in CuPy, the same source again gives the same module."""
        key = self._key(source)
        with self._loading, self.current():
            code, dependencies = self._latest.get(key, (None, None))
            if not (code and dependencies and dependencies.unchanged()):
                compiled = self._compile(source, key)
                if not (code := self.loaded.get(compiled.path.name)):
                    code = self._load(compiled)
                    code.first_site = self._number(code.sites)
                    self.loaded[compiled.path.name] = code
                self._latest[key] = (code, compiled.dependencies)
            self._start_heap(code.sites)
            return code

    @abc.abstractmethod
    def shared_memory(self, size: int) -> NDArray[numpy.uint8]:
        """Zeroed host memory that kernels reach at the same address."""

    @abc.abstractmethod
    def address_of(self, array: object) -> int | None:
        """None if it is no array. Raises TypeError for one that kernels cannot reach."""

    @abc.abstractmethod
    def _key(self, source: Source) -> str: ...

    @abc.abstractmethod
    def _compile(self, source: Source, key: str) -> cache.Compiled: ...

    @abc.abstractmethod
    def _load(self, compiled: cache.Compiled) -> Code: ...
