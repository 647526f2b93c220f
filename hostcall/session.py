"""`attach`, and the jobs that this process has open."""

from __future__ import annotations

import atexit
import os
import threading
from collections.abc import Mapping

from hostcall import backends, identity
from hostcall.backends.device import Device
from hostcall.errors import HostcallError, KernelError
from hostcall.job import Job
from hostcall.options import Options
from hostcall.text import remark

_jobs: dict[Device, Job] = {}
_attaching = threading.Lock()


def attach(
    name: str | None = None,
    *,
    backend: str = "auto",
    device: int | None = None,
    labels: Mapping[str, object] | None = None,
    echo: bool = True,
    ring_bytes: int = 32 << 20,
    on_full: str = "wait",
    patience: float = 10.0,
    heap: str = "device",
    heap_limit: int | None = None,
    heap_reserve: int = 0,
    boundscheck: bool = True,
) -> Job:
    """Has the daemon serve the kernels of one device, and starts a daemon if none answers.

    An earlier job on that device is closed first. docs/python.md describes the arguments.
    """
    options = Options(
        echo, ring_bytes, on_full, patience, heap, heap_limit, heap_reserve, boundscheck
    )
    name = identity.default_name() if name is None else name
    all_labels = identity.labels(labels or {})
    identity.check(name, all_labels)
    with _attaching:
        chosen = backends.get_device(backend, device)
        if earlier := _jobs.pop(chosen, None):
            try:
                earlier.close()
            except KernelError as error:
                remark(f"the earlier job {earlier.id} had failed: {error}")
        _jobs[chosen] = Job(chosen, name, all_labels, options)
        return _jobs[chosen]


@atexit.register
def _close_all() -> None:
    for job in _jobs.values():
        try:
            job._close(job._options.patience)
        except HostcallError as error:
            remark(str(error))


def _forget_all() -> None:
    global _attaching
    _attaching = threading.Lock()
    while _jobs:
        _jobs.popitem()[1]._abandon()


os.register_at_fork(after_in_child=_forget_all)
