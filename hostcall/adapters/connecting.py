"""What the adapters share. Nothing heavy is imported until a kernel has something to serve."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import inspect
import os
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from hostcall.core.everywhere import Everywhere
from hostcall.errors import HostcallError
from hostcall.wire import runs

if TYPE_CHECKING:
    from hostcall.devices.cuda import CudaDevice

# In PTX, or in a cubin's symbols. A false match only costs a compilation.
_SERVICES = re.compile(
    rb"\b(?:vprintf|__assertfail|malloc|free|__cuda_syscall_aligned_malloc|hostcall\.check)\b"
)


def has_services(image: str | bytes) -> bool:
    return bool(_SERVICES.search(image.encode() if isinstance(image, str) else image))


def registers_of(image: object) -> dict[str, int]:
    """Of each kernel in a framework's own binary. Empty if the driver is left to assemble it."""
    from hostcall.instrument import elf

    return elf.registers(image) if isinstance(image, bytes) and image[:4] == b"\x7fELF" else {}


def has_sites(image: object) -> bool:
    """Whether the pass found anything, which `has_services` only guesses."""
    return isinstance(image, bytes) and b"__hostcall_sites" in image


def to_serve(framework: str, image: str | bytes) -> bool:
    """Whether a module that has been compiled as usual should be replaced."""
    if not has_services(image):
        runs.report(runs.Served(framework, 0, 0))
        return False
    return True


@contextlib.contextmanager
def attempt(framework: str, what: str) -> Iterator[None]:
    """Whatever goes wrong in here, the program goes on with the kernel as it was."""
    try:
        yield
    except Exception as error:
        lines = str(error).strip().splitlines() or [type(error).__name__]
        reason = next((line for line in lines if "error" in line), lines[0])
        runs.report(runs.Missed(f"{what} of {framework}: {reason[:500]}"))


def device() -> CudaDevice | None:
    """The current device, if its kernels are to be served."""
    from hostcall import devices
    from hostcall.api import session

    if obstacle := devices.cuda_obstacle():
        raise HostcallError(obstacle)
    from hostcall.devices import cuda

    if Everywhere.options is None and not devices.known_device("cuda", cuda.current_index()):
        return None
    with cuda.despite_capture():
        current = devices.get_device("cuda", None)
        assert isinstance(current, cuda.CudaDevice)
        if current.driver.get("cuCtxGetCurrent") not in (0, current.primary):
            raise HostcallError("it is not in its device's primary context")
        return current if session.serving(current, Everywhere.options) else None


def adopt(framework: str, on: CudaDevice, module: int, anchors: Sequence[str] = ()) -> None:
    """Connects a CUmodule that has just been loaded, or the units of it that have these anchors."""
    from hostcall.api import session
    from hostcall.devices import cuda, gpu

    with cuda.despite_capture(), on.current():
        job = session.serving(on, None)
        assert job is not None
        whole = gpu.GpuModule(on, module)
        units = [gpu.Unit(on, found[0]) for name in anchors if (found := whole.find_global(name))]
        for part in units or (whole,):
            job._adopt(framework, part)


def before_reset(index: int) -> None:
    """Ends the device's job in good order, while its context is still there."""
    from hostcall import devices
    from hostcall.api import session
    from hostcall.devices import gpu

    device = devices.known_device("cuda", index)
    if isinstance(device, gpu.GpuDevice) and not device.was_reset():
        before = device.driver.get("cuCtxGetCurrent")
        if job := session.serving(device, None):
            job._close_for_reset()
        device.release()
        device.driver.call("cuCtxSetCurrent", before)  # or the dead one would stay current


def wrap(owner: Any, name: str, parameters: Sequence[str] = ()) -> Callable[[Any], Any]:
    """A decorator that puts a function in place of another, which it is given first."""
    original = getattr(owner, name)
    if missing := parameters and set(parameters) - set(inspect.signature(original).parameters):
        raise TypeError(f"{name} has no parameter {min(missing)}")

    def replace(function: Callable[..., Any]) -> None:
        @functools.wraps(original)
        def replacement(*arguments: Any, **keywords: Any) -> Any:
            return function(original, *arguments, **keywords)

        put(owner, name, replacement)

    return replace


def put(owner: Any, name: str, value: object) -> None:
    try:
        setattr(owner, name, value)
    except TypeError:  # a compiled class. Callers from Python still look in its dictionary.
        import gc

        gc.get_referents(vars(owner))[0][name] = value
        ctypes.pythonapi.PyType_Modified(ctypes.py_object(owner))


def after_synchronize(original: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    """For `wrap`: device lines come out before the call returns, and a fault is explained."""
    try:
        result = original(*arguments, **keywords)
    except Exception:
        _synchronized(failed=True)
        raise
    _synchronized(failed=False)
    return result


def _synchronized(failed: bool) -> None:
    # Another thread may be in the middle of importing it.
    if open_jobs := getattr(sys.modules.get("hostcall.api.session"), "open_jobs", None):
        for job in open_jobs():
            if job.backend == "cuda" and (failed or job._has_news()):
                from hostcall.devices import cuda

                with cuda.despite_capture():
                    job._follow()
    if extensions := _stub():
        extensions(failed)


@functools.cache
def _stub() -> Callable[[bool], object] | None:
    """Serves the extensions of this process that `hostcall nvcc` has built."""
    path = os.environ.get("HOSTCALL_STUB")
    return ctypes.CDLL(path).hostcall_synchronized if path and os.path.exists(path) else None
