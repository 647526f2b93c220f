"""Connecting a context's precompiled kernels to its job."""

import struct
from collections.abc import Mapping

from hostcall.compile import precompiled_runtime
from hostcall.core.job import JobCore
from hostcall.devices.gpu import GpuModule
from hostcall.instrument import trampolines
from hostcall.instrument.sites import kernel_site
from hostcall.interposer.companion import request_sites
from hostcall.interposer.companion.remote_device import RemoteDevice
from hostcall.wire.jobs import runs


class PrecompiledKernels:
    """Loads precompiled.cu into the context, and writes trampolines and sites as kernels are first
    used."""

    def __init__(
        self, job: JobCore, device: RemoteDevice, patched: Mapping[bytes, trampolines.Patched]
    ) -> None:
        self._job = job
        self._device = device
        self._patched = patched
        self._reported: set[tuple[bytes, bytes]] = set()

        driver = device.driver
        architecture = driver.architecture(device.index)
        cubin = precompiled_runtime.cubin(architecture)
        runtime = GpuModule(device, driver.get("cuModuleLoadData", cubin))
        runtime.first_site = 0  # the trampolines' tables hold whole ids
        job.connect(runtime)
        device.run(runtime.function("__hostcall_find_entries"))
        table = runtime.find_global("__hostcall_entries")
        assert table is not None
        self._entries = struct.unpack(f"<{len(trampolines.SERVICES)}Q", device.read(*table))
        free = trampolines.free_trampoline(self._entries, architecture)
        driver.invoke("hostcall_plan_free", device.id, free.code, len(free.code), *free[1:])

    def connect(self, variable: int, symbol: bytes) -> bool:
        """`variable` is the address of the trampolines in the kernel's module. Returns whether that
        does more than assert."""
        found = self._device.read(variable, trampolines.TABLE_OFFSET)
        patched = self._patched[trampolines.key_of(found)]
        unknown = self._site_for(None, patched)
        wanted = trampolines.connected(self._entries, variable, patched, unknown)
        if not wanted.startswith(found):
            self._device.write(variable, wanted)
        if place := patched.places.get(symbol):
            site = self._site_for(symbol.decode("latin-1"), patched)
            self._device.write(
                variable + trampolines.TABLE_OFFSET + 2 * place, site.to_bytes(2, "little")
            )
            if (patched.key, symbol) not in self._reported:
                self._reported.add((patched.key, symbol))
                runs.report(runs.Precompiled())
        return patched.services != {b"__assertfail"}

    def serve_requests(self, state: int) -> None:
        """`state` is the address of the variable by which a module's hc:: knows of us."""
        if not self._job.functions.has(request_sites.NAME):
            self._job.serve_calls()
            sites = request_sites.RequestSites(self._device.sites, self._job.add_site)
            self._job.functions.register(request_sites.NAME, request_sites.SIGNATURE, sites, False)
        self._device.write(state, self._job.requests_state.to_bytes(4, "little"))

    def _site_for(self, symbol: str | None, patched: trampolines.Patched) -> int:
        """All of a precompiled kernel's calls have one site."""
        return self._job.add_site(kernel_site(symbol, patched.allocates))
