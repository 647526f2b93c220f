"""Global hooks: they fill a module's __device__ globals by name."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

import numpy

from hostcall.api.job import Job, job_for
from hostcall.core.job import JobCore, on_module
from hostcall.devices.device import Loaded

Hook = TypeVar("Hook", bound=Callable[[Job], object])

_HOOKS: dict[str, Callable[[Job], object]] = {}


def global_hook(name: str) -> Callable[[Hook], Hook]:
    """A decorator for a function that takes the job, and returns the value of the global `name` as
    bytes, or as a numpy scalar or array of its size.

    It runs for each module that has the global, at `compile` and at every later `attach`. For a
    framework's module it runs once, as that is loaded.
    """
    if name.startswith("__hostcall"):
        raise ValueError(f"{name} is hostcall's own")

    def register(hook: Hook) -> Hook:
        _HOOKS[name] = hook
        return hook

    return register


def _fill_globals(job: JobCore, code: Loaded) -> None:
    for name, hook in list(_HOOKS.items()):
        with job.device.current():
            found = code.find_global(code.lowered.get(name, name))
        if not found:
            continue
        address, size = found
        value = hook(job_for(job))
        if not isinstance(value, bytes | numpy.generic | numpy.ndarray):
            raise TypeError(
                f"the hook for {name} must return bytes or a numpy value, not {value!r}"
            )
        data = value if isinstance(value, bytes) else value.tobytes()
        if len(data) != size:
            raise ValueError(f"the hook for {name} gave {len(data)} bytes, and it has {size}")
        job.device.write(address, data)


on_module.append(_fill_globals)
