"""`attach`, and the jobs that this process has open."""

from __future__ import annotations

import atexit
import os
import threading
from collections.abc import Callable, Mapping
from typing import Any

from hostcall import adapters, devices
from hostcall.api.job import Job
from hostcall.core import exits, identity, streams
from hostcall.devices.device import LocalDevice
from hostcall.errors import HostcallError, KernelError
from hostcall.options import Options
from hostcall.text import as_stored, remark_indented

watchers: list[Callable[[Job], None]] = []  # of each new job

_jobs: dict[LocalDevice, Job] = {}
_refused: dict[LocalDevice, str] = {}
_attaching = threading.RLock()


def attach(
    name: str | None = None,
    *,
    backend: str = "auto",
    device: int | None = None,
    labels: Mapping[str, object] | None = None,
    echo: bool = Options.echo,
    ring_bytes: int = Options.ring_bytes,
    on_full: str = Options.on_full,
    patience: float = Options.patience,
    heap: str = Options.heap,
    heap_limit: int | None = Options.heap_limit,
    heap_reserve: int = Options.heap_reserve,
    boundscheck: bool = Options.boundscheck,
) -> Job:
    """Has the daemon serve the kernels of one device, and starts a daemon if none answers.

    An earlier job on that device is closed first. docs/python.md describes the arguments.
    """
    options = Options(
        echo, ring_bytes, on_full, patience, heap, heap_limit, heap_reserve, boundscheck
    )
    name = identity.default_name() if name is None else as_stored(name)
    all_labels = identity.labels(labels or {})
    identity.check(name, all_labels)
    streams.fill_closed_descriptors()
    with _attaching:
        chosen = devices.get_device(backend, device)
        if earlier := _jobs.get(chosen):
            try:
                earlier.close()
            except KernelError as error:
                remark_indented(f"the earlier job {earlier.id} had failed: {error}")
        job = _open(chosen, name, all_labels, options, implicit=False)
    if job.backend == "cuda":
        adapters.install()
    return job


def serving(device: LocalDevice, options: Mapping[str, Any] | None) -> Job | None:
    """The device's last job. With `options`, one is attached if none is open."""
    with _attaching:
        job = _jobs.get(device)
        if options is None or (job and not job._closed):
            return job
        if device not in _refused:  # a daemon that is away must not cost a wait for each kernel
            try:
                streams.fill_closed_descriptors()
                name, labels = identity.default_name(), identity.labels({})
                return _open(device, name, labels, Options(**options), implicit=True)
            except HostcallError as error:
                _refused[device] = str(error)
        raise HostcallError(_refused[device])


def open_jobs() -> list[Job]:
    return [job for job in list(_jobs.values()) if not job._closed]


def _open(
    device: LocalDevice, name: str, labels: dict[str, str], options: Options, implicit: bool
) -> Job:
    job = _jobs[device] = Job(device, name, labels, options, implicit)
    # The device, the echo and the daemon may each take `patience` to close.
    exits.call_as_child_leaves(_close_all, 3 * options.patience)
    for watcher in watchers:
        watcher(job)
    return job


@atexit.register
def _close_all() -> None:
    for job in list(_jobs.values()):
        job._close_at_exit()


def _forget_all() -> None:
    global _attaching
    _attaching = threading.RLock()
    while _jobs:
        _jobs.popitem()[1]._abandon()


os.register_at_fork(after_in_child=_forget_all)
