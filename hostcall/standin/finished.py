"""Connecting a context's finished kernels to its job."""

from __future__ import annotations

import struct
from collections.abc import Mapping

from hostcall.compile import finished_runtime
from hostcall.core.job import JobCore
from hostcall.devices.device import Loaded
from hostcall.devices.gpu import GpuModule
from hostcall.instrument import gates
from hostcall.instrument.sites import kernel_site
from hostcall.standin import request_sites
from hostcall.standin.remote_device import RemoteDevice
from hostcall.wire import runs
from hostcall.wire.notes import Site


class _OneSite(Loaded):
    """All of a finished kernel's calls have one site."""

    def __init__(self, site: Site) -> None:
        self.sites = [site]

    def find_global(self, name: str) -> None:
        return None


class FinishedKernels:
    """Loads finished.cu into the context, and writes gates and sites as kernels are first used."""

    def __init__(
        self, job: JobCore, device: RemoteDevice, gated: Mapping[bytes, gates.Gated]
    ) -> None:
        self._job = job
        self._device = device
        self._gated = gated
        self._reported: set[tuple[bytes, bytes]] = set()

        driver = device.driver
        architecture = driver.architecture(device.index)
        cubin = finished_runtime.cubin(architecture)
        runtime = GpuModule(device, driver.get("cuModuleLoadData", cubin))
        runtime.first_site = 0  # the gates' tables hold whole ids
        job.connect(runtime)
        device.run(runtime.function("__hostcall_find_entries"))
        table = runtime.find_global("__hostcall_entries")
        assert table is not None
        self._entries = struct.unpack(f"<{len(gates.SERVICES)}Q", device.read(*table))
        gate = gates.free_gate(self._entries, architecture)
        driver.invoke("plan_free_gate", device.id, gate.code, len(gate.code), *gate[1:])

    def connect(self, variable: int, symbol: bytes) -> bool:
        """`variable` is the address of the gates in the kernel's module. Returns whether that
        does more than assert."""
        found = self._device.read(variable, gates.TABLE_OFFSET)
        gated = self._gated[gates.key_of(found)]
        unknown = self._site_for(None, gated)
        wanted = gates.connected(self._entries, variable, gated, unknown)
        if not wanted.startswith(found):
            self._device.write(variable, wanted)
        if place := gated.places.get(symbol):
            site = self._site_for(symbol.decode("latin-1"), gated)
            self._device.write(
                variable + gates.TABLE_OFFSET + 2 * place, site.to_bytes(2, "little")
            )
            if (gated.key, symbol) not in self._reported:
                self._reported.add((gated.key, symbol))
                runs.report(runs.Finished())
        return gated.services != {b"__assertfail"}

    def serve_requests(self, state: int) -> None:
        """`state` is the address of the variable by which a module's hc:: knows of us."""
        if not self._job.functions.has(request_sites.NAME):
            self._job.serve_calls()
            sites = request_sites.RequestSites(self._device.sites, self._id_of)
            self._job.functions.register(request_sites.NAME, request_sites.SIGNATURE, sites, False)
        self._device.write(state, self._job.requests_state.to_bytes(4, "little"))

    def _site_for(self, symbol: str | None, gated: gates.Gated) -> int:
        return self._id_of(kernel_site(symbol, gated.allocates))

    def _id_of(self, site: Site) -> int:
        holder = _OneSite(site)
        self._device.adopt(holder)
        self._job.connect(holder)
        return holder.first_site
