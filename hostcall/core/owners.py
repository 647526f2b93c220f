"""Which job owns each device's context in this process.

A context has one job at a time. `attach` replaces it, and every other front end shares it.
"""

from __future__ import annotations

import atexit
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from hostcall.core import exits, interposer
from hostcall.core.run_settings import requested
from hostcall.devices.device import Device
from hostcall.devices.gpu import GpuDevice
from hostcall.errors import HostcallError, KernelError
from hostcall.system import streams
from hostcall.wire.jobs.options import Options
from hostcall.wording.text import remark_indented

if TYPE_CHECKING:  # under `hostcall run` most processes have no job of their own
    from hostcall.core.job import JobCore

on_new_job: list[Callable[[JobCore], None]] = []

_jobs: dict[Device, JobCore] = {}  # the last of each, which may have closed
_refusals: dict[Device, str] = {}
_lock = threading.RLock()


@contextmanager
def exclusively() -> Iterator[None]:
    """Keeps other threads from opening a job, and so from making a second device for a context."""
    with _lock:
        streams.fill_closed_descriptors()
        yield


def replace(device: Device, name: str, labels: dict[str, str], options: Options) -> JobCore:
    """Closes the device's job, and opens another."""
    from hostcall.core.job import JobCore

    with exclusively():
        if earlier := _jobs.get(device):
            try:
                earlier.close()
            except KernelError as error:
                remark_indented(f"the earlier job {earlier.id} had failed: {error}")
        return _add(JobCore(device, name, labels, options))


def share(device: Device) -> JobCore | None:
    """The device's last job. If the run settings say so, one is opened where none is open."""
    from hostcall.core.job import JobCore

    with exclusively():
        job = _jobs.get(device)
        if requested.options is None or (job and not job.closed):
            return job
        if device not in _refusals:  # a daemon that is away must not cost a wait for each kernel
            try:
                return _add(JobCore.for_program(device, Options(**requested.options)))
            except HostcallError as error:
                _refusals[device] = str(error)
        raise HostcallError(_refusals[device])


def last_job(device: Device) -> JobCore | None:
    with _lock:
        return _jobs.get(device)


def open_jobs() -> list[JobCore]:
    return [job for job in list(_jobs.values()) if not job.closed]


def close_as_child_leaves(patience: float) -> None:
    # The device, the echo and the daemon may each take `patience` to close.
    exits.call_as_child_leaves(_close_with_companion, 3 * patience)


def _close_with_companion() -> None:
    _close_all()
    interposer.close()


def _add(job: JobCore) -> JobCore:
    _jobs[job.device] = job
    if isinstance(job.device, GpuDevice):
        interposer.share(job.device.cuda_context)
    close_as_child_leaves(job.options.patience)
    for callback in on_new_job:
        callback(job)
    return job


@atexit.register
def _close_all() -> None:
    since = time.monotonic()
    for job in list(_jobs.values()):
        job.close_at_exit(since)


def _forget_all() -> None:
    global _lock
    _lock = threading.RLock()
    while _jobs:
        _, job = _jobs.popitem()
        job.drop_after_fork()


os.register_at_fork(after_in_child=_forget_all)
