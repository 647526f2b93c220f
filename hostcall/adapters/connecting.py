"""Connecting a framework's device, modules and synchronizes to a job. Nothing heavy is imported
until a kernel needs instrumenting."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import sys
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from hostcall.core import interposer
from hostcall.core.run_settings import requested
from hostcall.errors import HostcallError

if TYPE_CHECKING:
    from hostcall.core.job import JobCore
    from hostcall.devices.cuda import CudaDevice


def device() -> CudaDevice | None:
    """The current device, if its kernels are to be instrumented."""
    from hostcall.core import owners
    from hostcall.devices import selection

    if obstacle := selection.cuda_obstacle():
        raise HostcallError(obstacle)
    from hostcall.devices import cuda

    if requested.options is None and not selection.known_device("cuda", cuda.current_index()):
        return None
    with cuda.despite_capture(), owners.exclusively():
        current = selection.get_device("cuda", None)
        assert isinstance(current, cuda.CudaDevice)
        if current.driver.get("cuCtxGetCurrent") not in (0, current.cuda_context):
            raise HostcallError("it is not in its device's primary context")
        return current if _is_companions(current) or owners.share(current) else None


def _is_companions(on: CudaDevice) -> bool:
    """Whether its kernels report to the interposer's job. A job of the program's own comes first,
    and the pytest plugin, global hooks and host functions need one."""
    from hostcall.core import owners

    hooks = getattr(sys.modules.get("hostcall.core.job"), "on_module", None)
    functions = getattr(sys.modules.get("hostcall.calls.provided"), "functions", None)
    needs_own = owners.last_job(on) or owners.on_new_job or hooks or functions
    return bool(interposer.library()) and not needs_own


def adopt(framework: str, on: CudaDevice, module: int, anchors: Sequence[str] = ()) -> None:
    """Connects a CUmodule that has just been loaded, or the units of it that have these anchors."""
    from hostcall.core import owners
    from hostcall.devices import cuda, gpu

    with cuda.despite_capture(), on.current():
        whole = gpu.GpuModule(on, module)
        addresses = [found[0] for name in anchors if (found := whole.find_global(name))]
        if job := owners.last_job(on):
            for part in [gpu.Unit(on, address) for address in addresses] or (whole,):
                job.adopt(framework, part)
            return
        for address in addresses or [0]:
            if not interposer.adopt(framework, module, address):
                raise HostcallError("its process has no companion")
    owners.close_as_child_leaves((requested.options or {}).get("patience", 0))
    # The companion's echo goes past this buffer, and must not overtake what is in it.
    with contextlib.suppress(AttributeError, OSError, ValueError):
        sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]


def before_reset(index: int) -> None:
    """Ends the device's job in good order, while its context is still there."""
    if "hostcall.core.owners" not in sys.modules:  # so there has been no job
        return
    from hostcall.core import owners
    from hostcall.devices import gpu, selection

    device = selection.known_device("cuda", index)
    if isinstance(device, gpu.GpuDevice) and not device.was_reset():
        before = device.driver.get("cuCtxGetCurrent")
        if job := owners.last_job(device):
            job.close_before_reset()
        device.release()
        device.driver.call("cuCtxSetCurrent", before)  # or the dead one would stay current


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
    for job in _open_jobs():
        if job.device.backend == "cuda" and (failed or job.has_news()):
            from hostcall.devices import cuda

            with cuda.despite_capture():
                job.catch_up()
    if tell_extensions := _extensions_hook():
        tell_extensions(failed)


def _open_jobs() -> list[JobCore]:
    """None until `owners` has been imported, which another thread may be in the middle of."""
    open_jobs = getattr(sys.modules.get("hostcall.core.owners"), "open_jobs", list)
    return list(open_jobs())


@functools.cache
def _extensions_hook() -> Callable[[bool], object] | None:
    """What to call for the extensions of this process that `hostcall nvcc` has built."""
    path = None if interposer.library() else os.environ.get("HOSTCALL_STUB")
    return ctypes.CDLL(path).hostcall_synchronized if path and os.path.exists(path) else None
