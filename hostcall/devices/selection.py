"""Choosing a backend. CUDA is loaded on first use, once, and wholly or not at all."""

import functools
import os

from hostcall.devices.device import LocalDevice
from hostcall.driver import LOCAL, driver_version
from hostcall.errors import HostcallError
from hostcall.wording.text import remark

BACKENDS = ("auto", "cuda", "cpu")

_devices: dict[tuple[str, int], LocalDevice] = {}
os.register_at_fork(after_in_child=_devices.clear)  # their threads stay with the parent


def requested(backend: str | None) -> str:
    """The backend that was asked for, by an argument or else by the environment."""
    variable = os.environ.get("HOSTCALL_BACKEND", "").strip().lower() or "auto"
    name = variable if backend in (None, "auto") else backend
    if name not in BACKENDS:
        origin = "backend" if name == backend else "HOSTCALL_BACKEND"
        raise ValueError(f"{origin} must be auto, cuda or cpu, not {name!r}")
    return name


def get_device(backend: str | None, index: int | None) -> LocalDevice:
    name = requested(backend)
    if name != "cpu" and (obstacle := cuda_obstacle()):
        if name == "cuda":
            raise HostcallError(f"cannot use CUDA: {obstacle}")
        _say_once(f"using the CPU backend: {obstacle}")
        name = "cpu"
    if name == "cpu":
        from hostcall.devices.cpu import CpuDevice

        if index:
            raise ValueError(f"the CPU backend has device 0 alone, not {index}")
        if ("cpu", 0) not in _devices:
            _devices["cpu", 0] = CpuDevice()
        return _devices["cpu", 0]

    from hostcall.devices import cuda

    if index is None:
        index = cuda.current_index()
    elif index not in range(count := LOCAL.get("cuDeviceGetCount")):
        raise ValueError(f"there is no device {index}: CUDA sees {count}")
    if ("cuda", index) not in _devices or _devices["cuda", index].was_reset():
        _devices["cuda", index] = cuda.CudaDevice(index)
    return _devices["cuda", index]


def known_device(name: str, index: int) -> LocalDevice | None:
    return _devices.get((name, index))


def extra_for(driver: tuple[int, int]) -> str:
    return "cuda13" if driver >= (13, 0) else "cuda12"


@functools.cache
def cuda_obstacle() -> str | None:
    """Why the CUDA backend cannot be used, or None."""
    driver = driver_version()
    if driver is None:
        return "there is no NVIDIA driver"
    if driver < (12, 0):
        return f"the NVIDIA driver is for CUDA {driver[0]}.{driver[1]}, and hostcall needs 12"
    try:
        from hostcall.devices import cuda

        cuda.require()
    except ModuleNotFoundError as error:
        return f"{error.name} is not installed: install hostcall's {extra_for(driver)} extra"
    except Exception as error:  # the bindings raise many kinds for a broken installation
        return " ".join(str(error).split())
    return None


_say_once = functools.cache(remark)
