"""Ending a program whose kernel has failed for good, when the driver never tells it.

On a GPU that several processes share, the driver now and then misses a kernel's trap. The program
would then wait in its next synchronize for ever, with or without hostcall.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import shlex
import sys
from collections.abc import Callable

from hostcall import _native
from hostcall.core.daemon_link import DaemonLink
from hostcall.core.run_settings import requested
from hostcall.devices.device import Device
from hostcall.devices.gpu import GpuDevice
from hostcall.driver.faults import DeviceFault
from hostcall.wire.homes import home
from hostcall.wire.jobs.options import Options
from hostcall.wording.text import remark

_ENDING_SECONDS = 3.0  # that native/hang_watch.cpp may take to explain and to exit
_LEAST_SECONDS = 2.0  # a crowded driver needs a while even when all goes well
_DUMP_SECONDS = 45.0  # a dump of a full grid takes up to a third of that
# With these, the user has asked the driver to take its time after a failure.
_DEBUGGING = (
    "CUDA_DEVICE_WAITS_ON_EXCEPTION",
    "CUDA_ENABLE_COREDUMP_ON_EXCEPTION",
    "CUDA_COREDUMP_FILE",
)

_Callback = ctypes.CFUNCTYPE(None)
# A watch outlasts a job that closes under a running kernel, until the device has another.
_watches: dict[Device, tuple[_native.HangWatch, object]] = {}


def start(device: Device, link: DaemonLink, options: Options, explain: Callable[[], None]) -> None:
    """`explain` prints the failure."""
    if any(os.environ.get(name, "") not in ("", "0") for name in _DEBUGGING):
        return
    seconds = max(options.patience - _ENDING_SECONDS, _LEAST_SECONDS)
    seconds += _DUMP_SECONDS if requested.exact else 0
    verdict = f"ending the program: a kernel failed {seconds:g} s ago, and the GPU driver hangs"

    def await_device() -> None:
        with contextlib.suppress(DeviceFault):
            device.wait(None)

    def explain_and_end() -> None:
        with contextlib.suppress(AttributeError, OSError, ValueError):  # it is None, or closed
            sys.stdout.flush()
        explain()
        remark(verdict)
        link.segment.set_context_dead()
        if isinstance(device, GpuDevice) and device.is_remote:
            device.driver.invoke("fflush", 0)
            device.driver.invoke("_exit", 1)

    callbacks = [_Callback(await_device), _Callback(explain_and_end)]
    wait, end = (ctypes.cast(callback, ctypes.c_void_p).value or 0 for callback in callbacks)
    # A context of this process is waited for without Python.
    context = device.cuda_context if isinstance(device, GpuDevice) and not device.is_remote else 0
    command = _command_without_python(verdict, link)
    pid = device.pid
    watch = _native.HangWatch(link.memfd, options.shift, seconds, pid, context, wait, end, command)
    _watches[device] = (watch, callbacks)


def _command_without_python(verdict: str, link: DaemonLink) -> bytes:
    """For a shell, in case the program holds the GIL as it waits."""
    errors = ["env", "-u", "HOSTCALL_CONNECT"]
    if link.home != home.SYSTEM:
        errors.append(f"HOSTCALL_HOME={link.home.store}")
    errors += [sys.executable, "-P", "-m", "hostcall_client", "errors", link.id]
    return os.fsencode(f"echo {shlex.quote(f'hostcall: {verdict}')} >&2; {shlex.join(errors)} >&2")
