"""Compiled modules and their kernels. They belong to a device, and outlive the job."""

import collections
import functools
import operator
from collections.abc import Sequence
from typing import Any

from hostcall.compile.program import Entry
from hostcall.devices.arguments import check_shape, pack
from hostcall.devices.device import Code, Launch, LocalDevice
from hostcall.driver.faults import DeviceFault
from hostcall.errors import HostcallError
from hostcall.instrument.sites import kernel_name, signature


class UnknownName(HostcallError, KeyError):
    """A KeyError, as `module[name]` should raise, that prints as a sentence."""

    __str__ = Exception.__str__


class Kernel:
    """A compiled kernel. Calling it launches it, as with CuPy's RawKernel."""

    def __init__(self, device: LocalDevice, code: Code, entry: Entry) -> None:
        self.name = kernel_name(entry.symbol)
        self._device = device
        self._code = code
        self._entry = entry

    def __call__(
        self,
        grid: Sequence[int],
        block: Sequence[int],
        args: Sequence[object] = (),
        *,
        stream: object = None,
        shared_mem: int = 0,
    ) -> None:
        device = self._device
        shape = check_shape(grid, block)
        if device.lost_by:
            raise HostcallError(
                f"{self.name} was compiled before {device.lost_by}: attach and compile again"
            )
        packed = pack(self.name, self._entry.parameters, args, device.address_of)
        if not 0 <= operator.index(shared_mem) < 1 << 31:
            raise ValueError(f"shared_mem cannot be {shared_mem:,} bytes")
        launch = Launch(self._entry.symbol, *shape, packed, shared_mem, stream, tuple(args))
        try:
            with device.current():
                self._code.launch(launch)
        except DeviceFault as error:
            raise device.explain(error.fault) from None
        device.launched.add(self.name)

    def __repr__(self) -> str:
        return f"<kernel {signature(self._entry.symbol)}>"


class Module:
    """The kernels and globals of one compiled source. `Job.compile` makes it."""

    def __init__(self, device: LocalDevice, code: Code) -> None:
        self._device = device
        self._code = code
        self._kernels: dict[str, Kernel] = {}

    def __getitem__(self, name: str) -> Kernel:
        """A kernel by its name, its signature, its symbol or a name expression."""
        if name not in self._kernels:
            self._kernels[name] = Kernel(self._device, self._code, self._find(name))
        return self._kernels[name]

    get_function = __getitem__

    def get_global(self, name: str) -> Any:
        """A cupy.cuda.MemoryPointer to the variable, or on the CPU a ctypes.c_void_p."""
        symbol = self._code.lowered.get(name, name)
        with self._device.current():
            if not (found := self._code.find_global(symbol)):
                raise UnknownName(f"the module has no global named {name!r}")
            return self._code.pointer_to(*found)

    @functools.cached_property
    def _entries_by_name(self) -> dict[str, list[Entry]]:
        """A symbol or a signature wins over a plain name that is spelt the same."""
        exact = collections.defaultdict[str, list[Entry]](list)
        plain = collections.defaultdict[str, list[Entry]](list)
        for entry in self._code.entries:
            plain[kernel_name(entry.symbol)].append(entry)
            for name in {entry.symbol, signature(entry.symbol)}:
                exact[name].append(entry)
        return {**plain, **exact}

    def _find(self, name: str) -> Entry:
        entries = self._code.entries
        found = self._entries_by_name.get(self._code.lowered.get(name, name), [])
        if len(found) > 1:
            choices = ", ".join(sorted(repr(signature(entry.symbol)) for entry in found))
            raise UnknownName(f"several kernels are named {name!r}: ask for one of {choices}")
        if not found:
            known = ", ".join(sorted({kernel_name(entry.symbol) for entry in entries})) or "none"
            raise UnknownName(
                f"the module has no kernel named {name!r}. It has: {known}. "
                "A template needs name_expressions."
            )
        return found[0]
