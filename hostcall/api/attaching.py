"""`attach`: how a Python program opens a job."""

from collections.abc import Mapping

from hostcall import adapters
from hostcall.api.job import Job, job_for
from hostcall.core import identity, owners
from hostcall.core.run_settings import requested
from hostcall.devices import selection
from hostcall.wire.jobs.options import Options
from hostcall.wording.text import as_stored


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
    heap_guard: bool | None = None,
    echo_to: str | None = None,
) -> Job:
    """Opens a job for one device's kernels, and starts a daemon if none answers.

    An earlier job on that device is closed first. docs/reference/python.md describes the arguments.
    """
    of_run = requested.options or {}
    if heap_guard is None:
        heap_guard = heap != "cuda" and of_run.get("heap_guard", Options.heap_guard)
    if echo_to is None:
        echo_to = of_run.get("echo_to", Options.echo_to)
    options = Options(
        echo,
        ring_bytes,
        on_full,
        patience,
        heap,
        heap_limit,
        heap_reserve,
        boundscheck,
        heap_guard,
        echo_to,
    )
    name = identity.default_name() if name is None else as_stored(name)
    all_labels = identity.labels(labels or {})
    identity.check(name, all_labels)
    with owners.exclusively():
        job = owners.replace(selection.get_device(backend, device), name, all_labels, options)
    if job.device.backend == "cuda":
        adapters.install()
    return job_for(job)
