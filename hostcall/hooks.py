"""Global hooks: they fill a module's __device__ globals by name."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, TypeVar

import numpy

if TYPE_CHECKING:
    from hostcall.backends.device import Code
    from hostcall.job import Job

Hook = TypeVar("Hook", bound=Callable[["Job"], object])

_HOOKS: dict[str, Callable[[Job, Code], object]] = {
    "__hostcall_context": lambda job, _: numpy.uint64(job._device.context),
    "__hostcall_first_site": lambda _, code: numpy.uint32(code.first_site),
    "__hostcall_boundscheck": lambda job, _: numpy.bool_(job._options.boundscheck),
}


def global_hook(name: str) -> Callable[[Hook], Hook]:
    """A decorator for a function that takes the job, and returns the value of the global `name` as
    bytes, or as a numpy scalar or array of its size.

    It runs for each module that has the global, at `compile` and at every later `attach`.
    """
    if name.startswith("__hostcall"):
        raise ValueError(f"{name} is hostcall's own")

    def register(hook: Hook) -> Hook:
        _HOOKS[name] = lambda job, _: hook(job)
        return hook

    return register


def fill(job: Job, code: Code) -> None:
    for name, hook in list(_HOOKS.items()):
        with job._device.current():
            found = code.find_global(code.lowered.get(name, name))
        if not found:
            continue
        value = hook(job, code)
        if not isinstance(value, bytes | numpy.generic | numpy.ndarray):
            raise TypeError(
                f"the hook for {name} must return bytes or a numpy value, not {value!r}"
            )
        data = value if isinstance(value, bytes) else value.tobytes()
        if len(data) != found[1]:
            raise ValueError(f"the hook for {name} gave {len(data)} bytes, and it has {found[1]}")
        job._device.write(found[0], data)
